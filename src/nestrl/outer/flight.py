"""Groups that are sampled but not yet trained on, and their way back into a resumed run.

`flight.json` keeps their tokens. An episode that had not ended is played again from those, so it
asks for the same jobs, and the queue already has them or their results.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from nestrl.agent_env.context import RunContext
from nestrl.agent_env.saved import Manifest
from nestrl.agents.dialogue import TokenPolicy, cached_usage
from nestrl.engine.example import Example
from nestrl.engine.learner import Batch
from nestrl.outer.journal import Journal
from nestrl.outer.methods import Advantage
from nestrl.store.files import write_text
from nestrl.store.formats import Damaged, read_record
from nestrl.store.ledger import Meter
from nestrl.store.scratch import discard
from nestrl.types.errors import Fault
from nestrl.types.records import Completion, Policy, ToolSpec, Trace, Usage
from nestrl.types.results import EpisodeResult
from nestrl.types.settings import AgentSettings, Scaffold
from nestrl.types.strict import Strict
from nestrl.types.task import Task

_FILE = "flight.json"
_CHANGED = "its tools answered otherwise when the run was resumed"


@dataclass(frozen=True, eq=False)
class Group:
    """Episodes on one task, whose jobs may still be running."""

    name: str
    version: int
    examples: list[Example | None]
    results: asyncio.Future[list[EpisodeResult]]

    def rewarded(self) -> list[tuple[Example, float | None]]:
        """Each conversation in which the agent spoke, with its reward."""
        pairs = zip(self.examples, self.results.result(), strict=True)
        return [(example, result.reward) for example, result in pairs if example]

    def weighted(self, advantage: Advantage) -> Batch:
        """Each conversation with the user's own advantage. It is empty if all of those are 0."""
        pairs = zip(self.examples, self.results.result(), strict=True)
        scored = [(example, result) for example, result in pairs if result.reward is not None]
        weights = advantage([result for _, result in scored]) if scored else []
        kept = [(e, w) for (e, _), w in zip(scored, weights, strict=True) if e and w is not None]
        return kept if any(weight for _, weight in kept) else []


class _SavedGroup(Strict):
    name: str
    version: int
    traces: tuple[Trace, ...]


class Flight(Strict):
    format: Literal[1] = 1
    step: int
    groups: tuple[_SavedGroup, ...]


def save_flight(run: Path, step: int, groups: Sequence[Group]) -> None:
    saved = []
    for group in groups:
        traces = tuple(example.trace if example else Trace() for example in group.examples)
        saved.append(_SavedGroup(name=group.name, version=group.version, traces=traces))
    write_text(run / _FILE, Flight(step=step, groups=tuple(saved)).model_dump_json())


def forget_flight(run: Path) -> None:
    (run / _FILE).unlink(missing_ok=True)


def read_flight(run: Path) -> Flight | None:
    with suppress(FileNotFoundError):
        return read_record(run / _FILE, Flight, "delete it, and new groups are sampled")
    return None


def resume_flight(ctx: RunContext, journal: Journal) -> list[Group]:
    """Take up the saved groups that no step up to the journal's has trained on."""
    flight = read_flight(ctx.run)
    # If a later checkpoint was lost, the weights that sampled these are gone.
    if flight is None or flight.step > journal.step:
        return []
    groups = []
    for group in flight.groups:
        if group.name not in journal.trained_groups:
            members = range(len(group.traces))
            results = asyncio.gather(*(_finish(ctx, journal, group, at) for at in members))
            examples = [Example(trace) if trace.sampled else None for trace in group.traces]
            groups.append(Group(group.name, group.version, examples, results))
    if groups:
        ctx.progress.say(f"taking up {len(groups)} groups that were in flight")
    return groups


async def _finish(
    ctx: RunContext, journal: Journal, group: _SavedGroup, member: int
) -> EpisodeResult:
    folder = journal.folder_of(group.name, member)
    with suppress(FileNotFoundError, Damaged):
        result = read_record(folder / "result.json", EpisodeResult, "delete it")
        # An episode that a fault or the run's budget left out gets another try.
        if result.validation is not None:
            return result
    task = ""
    with suppress(FileNotFoundError, Damaged):
        task = read_record(folder / "manifest.json", Manifest, "delete it").task.name
    discard(folder)
    agent = _Recorded(f"{ctx.run.name}@{group.version}", ctx.settings.agent, group.traces[member])
    return await journal.episode(group.name, member, agent, task).play()


@dataclass(frozen=True)
class _Recorded:
    """An agent that says again what was sampled, as long as it hears again what it heard."""

    name: str
    settings: AgentSettings
    trace: Trace

    @property
    def scaffold(self) -> Scaffold:
        return self.settings.scaffold

    @contextmanager
    def join(self, task: Task, tools: Sequence[ToolSpec], meter: Meter) -> Iterator[Policy]:
        policy = TokenPolicy(self.settings, task, tools, partial(self._complete, meter))
        yield policy
        if policy.dialogue.trace.sampled != self.trace.sampled:
            raise Fault(_CHANGED)

    async def _complete(self, meter: Meter, so_far: Trace) -> tuple[Completion, Usage]:
        start, first = len(so_far.tokens), len(so_far.sampled)
        places = enumerate(self.trace.sampled[first:], start)
        length = sum(expected == place for expected, place in places)
        if not length or self.trace.tokens[:start] != so_far.tokens:
            raise Fault(_CHANGED)
        said = Completion(self.trace.tokens[start:][:length], self.trace.logprobs[first:][:length])
        # The ledger has these tokens from the first time.
        meter.total += (usage := cached_usage(so_far, said))
        return said, usage
