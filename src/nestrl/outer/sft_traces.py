"""The warm start's data: demonstrations or saved episodes, written in the agent's own syntax."""

import asyncio
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import get_args

from nestrl.agent_env.context import RunContext
from nestrl.agent_env.episode import Episode
from nestrl.agent_env.saved import TRAJECTORY, SavedEpisode, read_conversation
from nestrl.agent_env.tools import tools_for
from nestrl.agents.demonstrator import demonstrator
from nestrl.agents.dialogue import Dialogue, context_tokens
from nestrl.agents.scripted import ASIDE, SLIP
from nestrl.agents.writing import alternatives
from nestrl.inner.stages import epochs
from nestrl.outer.curriculum import demonstrated_task, is_held_out
from nestrl.outer.drills import baseline_drill, example_drill
from nestrl.store.home import Home
from nestrl.store.profiles import load_settings
from nestrl.store.runs import find_run
from nestrl.store.scratch import folder_beside
from nestrl.tasks.families import family_name
from nestrl.types.errors import UserError
from nestrl.types.records import Message, ToolCall, Trace, Turn
from nestrl.types.settings import AgentSettings, Scaffold, Settings
from nestrl.types.task import Task

_STEPS_AT_ONCE = 4
_FIRST_DRILLED = 1_000_000


class _Unfit(Exception):
    """Why an episode teaches nothing to this agent."""


def shows_experiments(settings: Settings) -> bool:
    return bool(settings.tasks.constraints.max_experiments) and _shows_mending(settings)


def shows_rewrites(settings: Settings) -> bool:
    return bool(settings.warm_start.rewrite_steps) and _shows_mending(settings)


def _shows_mending(settings: Settings) -> bool:
    return settings.agent.role == "mender" and not settings.warm_start.imitate


async def sft_batches(ctx: RunContext, *, forks: bool = False) -> list[list[Trace]]:
    """One stage's batches: saved episodes if the settings name any, or else demonstrations.

    `forks` suits a trainer that runs a shared prefix once (see `Dialogue.choose`).
    """
    settings, plan = ctx.settings, ctx.settings.warm_start
    if plan.imitate:
        traces, count = load_sft_traces(ctx.home, settings)
        ctx.progress.say(count)
        order, size = epochs(traces, random.Random(plan.seed)), plan.episodes_per_task
        return [list(islice(order, plan.tasks_per_step * size)) for _ in range(plan.steps)]
    if settings.episode.scaffold == "blank" and settings.agent.role == "mender":
        raise UserError(
            "a mender's warm start teaches edits to the starter; "
            "use --profile writer, --scaffold starter, --imitate, or --set warm_start.steps=0"
        )
    steps = plan.rewrite_steps if shows_rewrites(settings) else plan.steps
    steps = plan.experiment_steps if shows_experiments(settings) else steps
    batches: list[list[Trace]] = []
    for start in range(0, steps, _STEPS_AT_ONCE):
        some = range(steps)[start:][:_STEPS_AT_ONCE]
        batches += await asyncio.gather(*(_demonstrations(ctx, step, forks) for step in some))
        ctx.progress.update("demonstrations", len(batches), steps)
    return batches


async def _demonstrations(ctx: RunContext, step: int, forks: bool) -> list[Trace]:
    """Play one step's episodes up to the submission, which is never trained or scored."""
    agent, plan = ctx.settings.agent, ctx.settings.warm_start
    if ctx.settings.episode.scaffold not in (None, *get_args(Scaffold)):
        # The script knows only the built-in scaffolds, and a warm start is shared between runs.
        ctx = replace(ctx, settings=load_settings(ctx.settings, {"episode.scaffold": None}))
    traces: list[Trace] = []
    author = demonstrator(f"{plan.seed} {step}", agent, shows_rewrites(ctx.settings))
    with folder_beside(ctx.home.root / "demonstrations") as scratch:
        for index in range(step * plan.tasks_per_step, (step + 1) * plan.tasks_per_step):
            task = demonstrated_task(index, ctx.settings)
            folders = [scratch / f"{index}-{copy}" for copy in range(plan.episodes_per_task)]
            episodes = [Episode(ctx, author, task, folder, index) for folder in folders]
            await asyncio.gather(*(episode.converse() for episode in episodes))
            for folder in folders:
                traces += _demonstrated(folder, task, agent, forks and agent.role == "writer")
            if agent.role == "writer":
                traces += _drills(task, index, ctx.settings)
    # A spent budget would have cut them short.
    ctx.ledger.check()
    return traces


def _demonstrated(folder: Path, task: Task, agent: AgentSettings, forks: bool) -> list[Trace]:
    dialogue, traces = Dialogue(agent.model, tools_for(task), agent.role), []
    for heard, call in _exchanges(folder, drops_refused=False):
        dialogue.hear(heard)
        if call.id == SLIP:
            dialogue.slip(dialogue.syntax.write(call))
        else:
            traces += dialogue.choose(call, alternatives(call, task.constraints) if forks else [])
    return [dialogue.trace, *traces]


def _drills(task: Task, index: int, settings: Settings) -> Iterator[Trace]:
    """The drills that go with the `index`th demonstration, each on a family of its own."""
    plan, model = settings.warm_start, settings.agent.model
    rng = random.Random(f"{plan.seed} drills {index}")
    for number in range(index * plan.drills, (index + 1) * plan.drills):
        yield example_drill(task, demonstrated_task(_FIRST_DRILLED + number, settings), model, rng)
    for _ in range(plan.drills // 2 if task.constraints.shows_baselines else 0):
        yield baseline_drill(task, model, rng)


def load_sft_traces(home: Home, settings: Settings) -> tuple[list[Trace], str]:
    """The usable episodes of those that `warm_start.imitate` names, and a line to count them."""
    folders = {f for name in settings.warm_start.imitate for f in _episodes(home, name)}
    traces, unfit = [], Counter[str]()
    for folder in sorted(folders):
        try:
            traces.append(_saved_trace(folder, settings))
        except _Unfit as reason:
            unfit[str(reason)] += 1
    counts = "; ".join(f"{count} {reason}" for reason, count in unfit.most_common())
    if not traces:
        raise UserError(f"--imitate: no episode is left to learn from: {counts}")
    return traces, f"imitating {len(traces)} of {len(folders)} episodes{counts and '; '}{counts}"


def _episodes(home: Home, name: str) -> list[Path]:
    # A workspace may hold any file, so the search stops at an episode's own folder.
    found = {path.parent for path in find_run(home.root, name).rglob(TRAJECTORY)}
    if not found:
        raise UserError(f"--imitate {name}: no {TRAJECTORY} in it; give a run or an episode")
    return [folder for folder in found if found.isdisjoint(folder.parents)]


def _saved_trace(folder: Path, settings: Settings) -> Trace:
    if not (folder / "result.json").is_file():
        raise _Unfit("never ended")
    saved, least = SavedEpisode.at(folder), settings.warm_start.min_reward
    task, reward = saved.manifest.task, saved.result.reward
    if is_held_out(family_name(task.family), settings):
        raise _Unfit("are of a held-out family")
    if reward is None or reward < least:
        raise _Unfit(f"earned less than --min-reward {least:g}")
    if saved.manifest.scaffold != (settings.episode.scaffold or settings.agent.scaffold):
        raise _Unfit("began with another --scaffold")
    dialogue = Dialogue(settings.agent.model, tools_for(task), settings.agent.role)
    for heard, call in _exchanges(folder, drops_refused=True):
        dialogue.hear(heard)
        if len(dialogue.trace.tokens) >= context_tokens(settings.agent, task):
            raise _Unfit("are longer than agent.max_context_tokens")
        said = dialogue.syntax.write(call)
        if len(said) > settings.agent.max_turn_tokens:
            raise _Unfit("have a call longer than agent.max_turn_tokens")
        dialogue.speak(said)
    if not dialogue.trace.sampled:
        raise _Unfit("made no call")
    return dialogue.trace


def _exchanges(folder: Path, drops_refused: bool) -> Iterator[tuple[list[Message], ToolCall]]:
    """An episode's calls, each with what the agent had just heard. Prose is dropped."""
    heard: list[Message] = []
    calls: list[ToolCall] | None = None
    for said in read_conversation(folder):
        if isinstance(said, Turn):
            calls = list(said.calls)
        elif calls is None:
            heard.append(said)
        elif said.role == "tool" and calls:
            call = calls.pop(0)
            if call.id != ASIDE and not (drops_refused and said.content.startswith("error: ")):
                yield heard, call
                heard = [said]
