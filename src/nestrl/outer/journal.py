"""The record that every trainer of the agent keeps: groups started, steps and checkpoints."""

import random
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path

from nestrl.agent_env.context import Agent, RunContext
from nestrl.agent_env.episode import Episode
from nestrl.agent_env.reward import summarise
from nestrl.agents.role import save_role
from nestrl.console.curve import draw_curve
from nestrl.console.text import step_line
from nestrl.engine.learner import StepReport
from nestrl.jobs.queue import Queue
from nestrl.outer.checkpoints import log_step, read_steps
from nestrl.outer.curriculum import job_seed, task_at
from nestrl.outer.methods import method_versions, own_sampler
from nestrl.store.files import flush, new_folder, write_text
from nestrl.store.formats import read_record
from nestrl.store.home import write_manifest
from nestrl.store.runs import checkpoints, newest_weights
from nestrl.store.scratch import discard
from nestrl.types.errors import Fault, RunOverBudget
from nestrl.types.results import EpisodeResult, Step, TrainResult
from nestrl.types.task import Task


class Journal:
    """A training run's folder, from its newest checkpoint on."""

    def __init__(self, ctx: RunContext, tasks: list[Task], origin: str | None) -> None:
        write_manifest(
            ctx.run,
            "train",
            started_from=origin,
            seeds={"run": ctx.settings.seed},
            tasks=[task.model_dump(mode="json") for task in tasks],
            settings=ctx.settings.model_dump(mode="json"),
            methods=method_versions(ctx.settings),
        )
        self.step = max(checkpoints(ctx.run), default=0)
        self._ctx = ctx
        self._tasks = tasks
        # Later lines of the log describe weights that were lost.
        self._steps = [step for step in read_steps(ctx.run) if step.step <= self.step]
        lines = (f"{step.model_dump_json()}\n" for step in self._steps)
        write_text(ctx.run / "steps.jsonl", "".join(lines))
        # A group that a stop cut short keeps its folder, and one that was used keeps its name.
        names = self.trained_groups | {path.name for path in ctx.run.glob("episodes/*")}
        self.next_group = 1 + max((int(name) for name in names if name.isdecimal()), default=-1)
        self._sampler, self._sampled = own_sampler(ctx.settings), dict[str, Task]()
        self._past = self._trained_episodes() if self._sampler else []
        self._start_step()

    @property
    def agent_name(self) -> str:
        return f"{self._ctx.run.name}@{self.step}"

    @property
    def trained_groups(self) -> set[str]:
        return {group for step in self._steps for group in step.groups}

    def new_group(self, agent: Agent) -> tuple[str, list[Episode]]:
        """The next group's name and episodes."""
        name, size = f"{self.next_group:05d}", self._ctx.settings.outer.group_size
        self.next_group += 1
        return name, [self.episode(name, member, agent) for member in range(size)]

    def episode(self, group: str, member: int, agent: Agent, began_on: str = "") -> Episode:
        """One of a group's episodes. It keeps the task that it `began_on` in another release."""
        due = self.task_of(group, began_on)
        task = next((task for task in (due, *self._tasks) if task.name == began_on), due)
        seed = job_seed(self._ctx.settings.seed, int(group))
        return Episode(self._ctx, agent, task, self.folder_of(group, member), seed)

    def folder_of(self, group: str, member: int) -> Path:
        return self._ctx.run / "episodes" / group / str(member)

    def task_of(self, group: str, began_on: str = "") -> Task:
        seed = self._ctx.settings.seed
        if self._sampler is None:
            return task_at(int(group), self._tasks, seed)
        if group not in self._sampled:
            # A resumed group keeps its task, though the sampler has learnt more since.
            kept = next((task for task in self._tasks if task.name == began_on), None)
            rng = random.Random(f"{seed} task {group}")
            self._sampled[group] = kept or self._sampler(self._tasks, self._past, rng)
        return self._sampled[group]

    def _trained_episodes(self) -> list[EpisodeResult]:
        groups = (self._ctx.run / "episodes" / name for s in self._steps for name in s.groups)
        paths = (path for group in groups for path in sorted(group.glob("*/result.json")))
        return [read_record(path, EpisodeResult, "delete it") for path in paths]

    def require_usable(self, groups: Iterable[Sequence[EpisodeResult]]) -> None:
        """Refuse a step in which the budget cut an episode short, or which is all faults."""
        episodes = list(chain(*groups))
        for episode in episodes:
            # Without that episode, its group would favour whatever ended soonest.
            if episode.outcome == "over_budget" and episode.validation is None:
                raise RunOverBudget(episode.cause)
        if all(episode.outcome == "fault" for episode in episodes):
            raise Fault(f"every episode of a step ended in a fault: {episodes[0].cause}")

    def log(
        self, groups: Mapping[str, Sequence[EpisodeResult]], report: StepReport, staleness: int
    ) -> None:
        """Record a step. Do so before `save`, so that no checkpoint lacks its line."""
        ctx = self._ctx
        self.step += 1
        queued, running = Queue(ctx.home.queue).counts()
        step = Step(
            **dict(summarise(list(chain(*groups.values())), ctx.settings.reward)),
            step=self.step,
            groups=tuple(groups),
            groups_with_signal=report.groups_with_signal,
            staleness=staleness,
            mismatch=report.mismatch,
            seconds=round(time.monotonic() - self._clock, 2),
            queued=queued,
            running=running,
            spent_usd=ctx.ledger.spent_usd,
        )
        self._steps.append(step)
        self._past += chain(*groups.values()) if self._sampler else ()
        log_step(ctx.run, step)
        ctx.progress.say(step_line(step))
        self._start_step()
        draw_curve(self._steps, ctx.run / "curve.png")

    def save(self, write: Callable[[Path], None], prune: Callable[[Path], None] = discard) -> None:
        """Let `write` fill this step's checkpoint, and `prune` those that are no longer kept."""
        run, every = self._ctx.run, self._ctx.settings.outer.checkpoint_every
        with new_folder(run / "checkpoints" / f"step_{self.step:04d}") as folder:
            write(folder)
            save_role(folder, self._ctx.settings.agent)
            # This comes before older ones go, so that a power cut cannot leave the run with none.
            for path in (*folder.iterdir(), run / "steps.jsonl"):
                flush(path)
        for step, path in checkpoints(run).items():
            # The one before stays too, as another command may be about to load it.
            if step < self.step - 1 and step % every:
                prune(path)

    def result(self, stopped: str | None = None) -> TrainResult:
        run, steps, newest = self._ctx.run, tuple(self._steps), newest_weights(self._ctx.run)
        return TrainResult(run_dir=run, steps=steps, checkpoint=newest, stopped=stopped)

    def _start_step(self) -> None:
        self._clock = time.monotonic()
        self._ctx.progress.update("training the agent", self.step, self._ctx.settings.outer.steps)
