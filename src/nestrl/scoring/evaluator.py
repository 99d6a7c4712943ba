"""The evaluator. It runs no agent code, and owns the format, the decoding and the scoring."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from nestrl.rollouts.play import Rollout, roll_out
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.tasks.families import family_of
from nestrl.tasks.family import FamilyEnvironment
from nestrl.types.errors import UserError
from nestrl.types.job import Prediction
from nestrl.types.records import Problem, Sampler
from nestrl.types.task import Task

_BATCH = 128
_BATCH_CHARACTERS = 24_000


def mean_score(predictions: Sequence[Prediction]) -> float:
    return sum(prediction.score for prediction in predictions) / len(predictions)


def predict(
    new_sampler: Callable[[], Sampler],
    student: str,
    task: Task,
    problems: Sequence[Problem],
    prompt_format: PromptFormat | None = None,
) -> tuple[Prediction, ...]:
    """Play and score each problem greedily. A sampler serves one batch, to bound its memory."""
    family = family_of(task)
    prompt_format = prompt_format or PromptFormat.of(family, task.level, student)
    if family.runner:
        from nestrl.scoring.served import ServedStudent  # It imports verifiers.

        served = family.runner(
            batches(problems), lambda: ServedStudent(new_sampler(), prompt_format)
        )
        return tuple(served)

    def play(batch: Sequence[Problem]) -> list[Rollout]:
        return roll_out(new_sampler(), FamilyEnvironment(family), prompt_format, batch, 0.0)

    played: Iterator[list[Rollout]] = map(play, batches(problems))
    if family.is_served:
        from nestrl.engine.cores import side_by_side  # It imports torch.

        played = side_by_side([partial(play, batch) for batch in batches(problems)])
    return tuple(_prediction(rollout, family.name) for batch in played for rollout in batch)


def _prediction(rollout: Rollout, family: str) -> Prediction:
    score, transcript = rollout.reward, rollout.transcript
    if score is None or not math.isfinite(score):
        raise UserError(
            f"{family}: its scorer gave {score} for the answer {transcript.answer!r:.40}; "
            "make it return a number from 0 to 1"
        )
    return Prediction(score=score, confidence=rollout.confidence, **transcript.to_json())


def batches(problems: Sequence[Problem]) -> Iterator[Sequence[Problem]]:
    longest = max(map(_characters, problems))
    size = max(1, min(_BATCH, _BATCH_CHARACTERS // longest))
    return (problems[start : start + size] for start in range(0, len(problems), size))


def _characters(problem: Problem) -> int:
    chat = problem.conversation
    return max(len(problem.prompt), sum(len(m["content"]) for m in chat.messages) if chat else 0)
