"""The embedded trainer: supervised training and GRPO on a student, in this process."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TypeVar

from nestrl.engine.learner import Learner
from nestrl.engine.lora import Adapter
from nestrl.engine.model import Example, Past, load_model
from nestrl.jobs.demonstrations import Demonstrations
from nestrl.rollouts.loop import roll_out
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.store.exports import PROMPT_FORMAT
from nestrl.store.files import new_folder, write_json
from nestrl.tasks.rows import family_of
from nestrl.types.job import CurvePoint, Job, Stage, Trained
from nestrl.types.protocols import Environment
from nestrl.types.records import Trace
from nestrl.types.training import JobConfig

T = TypeVar("T")


class EmbeddedTrainer:
    def __init__(self, on_step: Callable[[CurvePoint], object]) -> None:
        self._on_step = on_step

    def train(self, job: Job, env: Environment, out: Path) -> Trained:
        run = _Run(job, env)
        notes = []
        for stage in job.stages:
            is_grpo = stage.kind == "grpo"
            for point in run.reinforce(stage.config) if is_grpo else run.imitate(stage):
                self._on_step(point)
        if run.work >= job.task.constraints.allowance:
            notes.append(f"the allowance ran out after step {len(run.curve)}")
        reinforced = [point for point in run.curve if point.loss is None]
        if reinforced and not any(point.groups_with_signal for point in reinforced):
            is_max_rl = any(stage.config.algo.type == "max_rl" for stage in job.stages)
            other = ", or a mean too low for max_rl" if is_max_rl else ""
            what = "nothing was learnt" if reinforced == run.curve else "GRPO added nothing"
            notes.append(f"{what}: every group had equal rewards{other}")
        with new_folder(out) as folder:
            run.adapter.save(folder, job.model)
            write_json(folder / PROMPT_FORMAT, run.prompt_format.to_json())
        drawn = tuple(sorted(run.drawn)) if job.task.constraints.max_experiments else None
        return Trained(
            adapter=out, curve=tuple(run.curve), work=run.work, notes=tuple(notes), drawn=drawn
        )


class _Run:
    """What the stages of one job share."""

    def __init__(self, job: Job, env: Environment) -> None:
        self.model = model = load_model(job.model, job.device)
        self._family = family_of(job.task)
        self.prompt_format = PromptFormat.of(self._family, job.task.level, job.model)
        self.adapter = (
            Adapter.load(job.parent, model.shapes, model.device)
            if job.parent
            else Adapter.new(model.shapes, job.stages[0].config.lora, job.seed, model.device)
        )
        self.curve: list[CurvePoint] = []
        self.work = 0.0
        self.drawn: set[int] = set()
        self._env = env
        self._allowance = job.task.constraints.allowance
        self._rng = random.Random(job.seed)
        self._order = epochs(range(len(job.problems)), self._rng)
        self._all = job.problems

    def imitate(self, stage: Stage) -> Iterator[CurvePoint]:
        config, fit = stage.config, stage.label_fit
        self.drawn.update(range(len(self._all)))
        shown = Demonstrations(self._all, self._family, self._env, self.prompt_format, self.model)
        order = shown.order(self._rng)
        batches = [list(islice(order, config.batch_size)) for _ in range(config.steps)]
        fitted = shown.labelled(fit.rows, self._rng) if fit else []
        is_pooled = bool(fit and fit.pooled and fitted)
        if is_pooled:
            # One charge covers both fits, and comes before the first.
            if not self._afford(shown.traces(fitted)):
                return
            self.adapter = shown.pooled(self.adapter, fitted)
        shown.expect(chain(*batches, fitted))
        learner = Learner(self.model, self.adapter, config, config.steps)
        for batch in batches:
            examples = shown.examples(self.adapter, batch)
            if not self._afford(example.trace for example in examples):
                return
            loss = learner.imitate(examples)
            step = len(self.curve) + 1
            self.curve.append(CurvePoint(step=step, reward=None, groups_with_signal=0, loss=loss))
            yield self.curve[-1]
        if fitted and (is_pooled or self._afford(shown.traces(fitted))):
            self.adapter = shown.with_readout(self.adapter, fitted)

    def reinforce(self, config: JobConfig) -> Iterator[CurvePoint]:
        learner = Learner(self.model, self.adapter, config, config.steps)
        size, past = config.group_size, Past(tokens=len(self.prompt_format.opening("")))
        for _ in range(config.steps):
            drawn = list(islice(self._order, config.batch_size // size))
            self.drawn.update(drawn)
            batch = [self._all[index] for index in drawn for _ in range(size)]
            sampler = self.model.sampler(self.adapter, self._rng.getrandbits(32), past)
            rollouts = roll_out(sampler, self._env, self.prompt_format, batch, config.temperature)
            if not self._afford(rollout.trace for rollout in rollouts):
                return
            tried = [(Example.sampled_by(sampler, r.trace), r.reward) for r in rollouts]
            del sampler
            past.trim()
            groups = [tried[start : start + size] for start in range(0, len(tried), size)]
            report = learner.reinforce(groups, config.temperature)
            rewards = [r.reward for r in rollouts if r.reward is not None]
            point = CurvePoint(
                step=len(self.curve) + 1,
                reward=sum(reward / len(rewards) for reward in rewards) if rewards else None,
                groups_with_signal=report.groups_with_signal,
            )
            self.curve.append(point)
            yield point

    def _afford(self, traces: Iterable[Trace]) -> bool:
        """The step that overruns the allowance is not trained on, so no job gains by it."""
        work = self.model.parameter_count * sum(len(trace.tokens) for trace in traces)
        self.work = min(self._allowance, self.work + work)
        return self.work < self._allowance


def epochs(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    while True:
        yield from rng.sample(items, len(items))
