"""A job's stages, SFT and GRPO, run one after the other on the same adapter."""

import random
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from nestrl.engine.lora import Adapter
from nestrl.engine.model import load_model
from nestrl.engine.own_loss import own_loss
from nestrl.inner.loop import train_grpo
from nestrl.inner.sft import train_sft
from nestrl.inner.training import Training
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.store.exports import PROMPT_FORMAT
from nestrl.store.files import new_folder, write_json
from nestrl.store.user_module import UserFunction
from nestrl.tasks.families import family_of
from nestrl.types.job import Job, OnStep, Trained
from nestrl.types.records import Environment

T = TypeVar("T")


def train_stages(job: Job, env: Environment, out: Path, on_step: OnStep) -> Trained:
    run = _start(job, env)
    for stage in job.stages:
        if stage.kind == "supervised":
            points = train_sft(run, stage)
        else:
            points = train_grpo(run, stage.config)
        for point in points:
            run.curve.append(point)
            on_step(point)
    if run.work >= run.allowance:
        run.notes.insert(0, f"the allowance ran out after step {len(run.curve)}")
    with new_folder(out) as folder:
        run.adapter.save(folder, job.model)
        write_json(folder / PROMPT_FORMAT, run.prompt_format.to_json())
    drawn = tuple(sorted(run.drawn)) if job.task.constraints.max_experiments else None
    return Trained(
        adapter=out, curve=tuple(run.curve), work=run.work, notes=tuple(run.notes), drawn=drawn
    )


def _start(job: Job, env: Environment) -> Training:
    model, family = load_model(job.model, job.device, job.precision), family_of(job.task)
    if job.parent:
        adapter = Adapter.load(job.parent, model.shapes, model.device)
    else:
        adapter = Adapter.new(model.shapes, job.stages[0].config.lora, job.seed, model.device)
    rng, own = random.Random(job.seed), job.loss
    return Training(
        model=model,
        adapter=adapter,
        family=family,
        prompt_format=PromptFormat.of(family, job.task.level, job.model),
        env=family.training_environment(env),
        problems=job.problems,
        order=epochs(range(len(job.problems)), rng),
        rng=rng,
        allowance=job.task.constraints.allowance,
        token_loss=own_loss(UserFunction(own.file, own.name, own.text), own.seconds)
        if own
        else None,
    )


def epochs(items: Sequence[T], rng: random.Random) -> Iterator[T]:
    while True:
        yield from rng.sample(items, len(items))
