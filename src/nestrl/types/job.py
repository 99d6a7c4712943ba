"""A job, and what comes of it."""

import hashlib
from collections.abc import Callable
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from nestrl.types.records import Problem
from nestrl.types.settings import KindName, Precision, SandboxSettings
from nestrl.types.strict import Strict, digest
from nestrl.types.task import Split, Task
from nestrl.types.training import JobConfig, LabelFit


@cache
def code_digest() -> str:
    """A hash of nestrl's source and of the libraries that compute, for the keys of results."""
    state = hashlib.sha256(f"{version('torch')} {version('transformers')}".encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        state.update(path.read_bytes())
    return state.hexdigest()[:20]


def route(owner: str = "") -> str:
    """The name for workers that run this very code and, with an `owner`, are that command's."""
    return digest([code_digest(), owner])[:10]


class Stage(Strict):
    kind: Literal["grpo", "supervised"] = "grpo"
    config: JobConfig
    """A supervised stage reads only its steps, batch size, optimizer, scheduler and LoRA."""
    label_fit: LabelFit | None = Field(None, exclude_if=lambda fit: fit is None)
    held_out: int = Field(0, exclude_if=lambda rows: not rows)
    swaps: float = Field(0.0, exclude_if=lambda share: not share)


class OwnLoss(Strict):
    """The user's loss. Its text is here, so that an edit makes another job."""

    file: Path
    name: str
    text: str
    seconds: float


class Job(Strict):
    """All that a worker needs to train a student. With no stages it only scores."""

    format: Literal[1] = 1
    nestrl: str = Field(default_factory=cache(lambda: version("nestrl")))
    task: Task
    model: str
    """The student, by Hugging Face name or folder."""
    trainer: KindName = "embedded"
    """It also decides the sampler that scores: our engine, or vLLM for prime-rl."""
    device: str = "auto"
    precision: Precision = Field(None, exclude_if=lambda precision: precision is None)
    splits: dict[Split, str]
    """The splits to score, each with the key of the untrained student's score on it."""
    seed: int = 0
    stages: tuple[Stage, ...] = ()
    files: dict[str, str] = {}
    problems: tuple[Problem, ...] = ()
    parent: Path | None = None
    """An adapter to continue from or to score, by its path in the home."""
    sandbox: SandboxSettings = SandboxSettings()
    loss: OwnLoss | None = Field(None, exclude_if=lambda loss: loss is None)
    repeat: str = Field("", exclude_if=lambda repeat: not repeat)
    """Changes only the name, so that a replay is not answered from the first run's result."""
    route: str = Field("", exclude_if=lambda route: not route)
    """Which workers may take it; any, if empty. It makes the code a part of the name."""

    @cached_property
    def id(self) -> str:
        """Named by content, so that the same job is never run twice.

        Route and trainer are spelt out, so that a worker can choose jobs without reading them.
        """
        return "-".join(
            filter(None, [digest(self.model_dump(mode="json")), self.route, self.trainer])
        )


class CurvePoint(Strict):
    step: int
    reward: float | None
    """The mean of the workspace's own rubric."""
    groups_with_signal: int
    loss: float | None = Field(None, exclude_if=lambda loss: loss is None)
    """Per token. A supervised step has this in place of a reward."""


OnStep = Callable[[CurvePoint], object]


class Trained(Strict):
    adapter: Path
    curve: tuple[CurvePoint, ...]
    work: float
    notes: tuple[str, ...] = ()
    drawn: tuple[int, ...] | None = Field(None, exclude_if=lambda drawn: drawn is None)
    """Which of the job's problems it trained on, if not all. Only experiments keep this."""


class Prediction(Strict):
    """What a student did on one problem of a split."""

    answer: str | None
    score: float
    confidence: float | None = None
    """The answer's probability among the labels, if the task has labels."""
    calls: tuple[dict[str, Any], ...] = ()


class JobResult(Strict):
    format: Literal[1] = 1
    status: Literal["done", "job_failed", "fault"]
    cause: str | None = None
    trained: Trained | None = None
    scores: dict[Split, float] = {}
    by_problem: dict[Split, tuple[float, ...]] = Field({}, exclude_if=lambda scores: not scores)
    """The scores of which `scores` are the means, in each split's order."""
    predictions: dict[Split, tuple[Prediction, ...]] = Field({}, exclude_if=lambda made: not made)
    """In the split's order. Only tasks with rows or experiments keep them."""
    seconds: float = 0.0
