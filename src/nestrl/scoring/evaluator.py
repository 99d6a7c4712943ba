"""The evaluator. It runs no agent code, and owns the format, the decoding and the scoring."""

from collections.abc import Callable, Iterator, Sequence

from nestrl.rollouts.loop import roll_out
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.tasks.family import FamilyEnvironment
from nestrl.tasks.outside.family import OutsideFamily
from nestrl.tasks.rows import family_of
from nestrl.types.job import Prediction
from nestrl.types.protocols import Sampler
from nestrl.types.records import Problem
from nestrl.types.task import Task

VERSION = 1
"""Raise it when a change can move a score. Frozen baselines are then made again."""
_BATCH = 128
_BATCH_CHARACTERS = 24_000


def score(
    new_sampler: Callable[[], Sampler], student: str, task: Task, problems: Sequence[Problem]
) -> float:
    return mean_score(predict(new_sampler, student, task, problems))


def mean_score(predictions: Sequence[Prediction]) -> float:
    return sum(prediction.score for prediction in predictions) / len(predictions)


def predict(
    new_sampler: Callable[[], Sampler], student: str, task: Task, problems: Sequence[Problem]
) -> tuple[Prediction, ...]:
    """Greedy rollouts. A sampler serves one batch, which bounds its memory."""
    family = family_of(task)
    prompt_format = PromptFormat.of(family, task.level, student)
    if isinstance(family, OutsideFamily) and family.preamble is not None:
        from nestrl.scoring import served  # It imports verifiers.

        return served.predict(new_sampler, student, family, prompt_format, batches(problems))
    return tuple(
        Prediction(score=r.reward or 0.0, confidence=r.confidence, **r.transcript.to_json())
        for batch in batches(problems)
        for r in roll_out(new_sampler(), FamilyEnvironment(family), prompt_format, batch, 0.0)
    )


def batches(problems: Sequence[Problem]) -> Iterator[Sequence[Problem]]:
    longest = max(len(problem.prompt) for problem in problems)
    size = max(1, min(_BATCH, _BATCH_CHARACTERS // longest))
    return (problems[start : start + size] for start in range(0, len(problems), size))
