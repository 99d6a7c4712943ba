"""A tune's sealed predictions, stored, and scored beside the rivals that need no student."""

from collections.abc import Sequence
from operator import attrgetter
from statistics import fmean, mode
from typing import Any

from nestrl.agent_env.context import RunContext
from nestrl.scoring.evaluator import mean_score
from nestrl.scoring.intervals import score_interval
from nestrl.store.files import write_text
from nestrl.tasks.rows import RowsFamily
from nestrl.tuning import classifiers
from nestrl.tuning.data.files import write_table
from nestrl.tuning.dataset import Dataset
from nestrl.tuning.errors import error_tables, tag_f1
from nestrl.types.errors import NestrlError
from nestrl.types.job import Prediction
from nestrl.types.tuning import ScoredRow

_WORST = 10


def sealed_scores(
    ctx: RunContext, data: Dataset, family: RowsFamily, predictions: Sequence[Prediction]
) -> dict[str, Any]:
    """The fields of the result that follow from the predictions."""
    rows = [
        ScoredRow(place=row.place, prompt=row.prompt, expected=row.answer, **dict(prediction))
        for row, prediction in zip(data.splits["sealed"], predictions, strict=True)
    ]
    write_text(ctx.run / "predictions.jsonl", "".join(f"{r.model_dump_json()}\n" for r in rows))
    errors = [row for row in rows if row.score < 1 or data.reward]
    errors.sort(key=lambda row: (row.score, -(row.confidence or 0)))
    columns = ("place", "prompt", "expected", "answer", "score", "confidence")
    write_table(ctx.run / "errors.csv", columns, list(map(attrgetter(*columns), errors)))
    facts = {
        "post": mean_score(predictions),
        "post_ci": score_interval([row.score for row in rows]),
        "worst": tuple(errors[:_WORST]),
    }
    if data.reward:
        return facts
    wholes = [float(row.score == 1) for row in rows]
    facts |= {"whole": fmean(wholes), "whole_ci": score_interval(wholes)}
    return facts | error_tables(rows, data.scorer) | _rivals(ctx, data, family, rows)


def _rivals(
    ctx: RunContext, data: Dataset, family: RowsFamily, rows: Sequence[ScoredRow]
) -> dict[str, Any]:
    train, prompts = data.splits["train"], [row.prompt for row in rows]

    def score(answers: Sequence[str]) -> float:
        pairs = zip(answers, rows, strict=True)
        return fmean(family.score_answer(given, row.expected, row.prompt) for given, row in pairs)

    found = {"majority": score([mode(row.answer for row in train)] * len(rows))}
    if data.scorer == "tags":
        theirs, expected = classifiers.tfidf(train, prompts, True), [row.expected for row in rows]
        found |= {"f1": tag_f1([row.answer or "" for row in rows], expected)}
        found |= {"tfidf": score(theirs), "tfidf_f1": tag_f1(theirs, expected)}
    if data.examples.labels:
        found["tfidf"] = score(classifiers.tfidf(train, prompts))
    if data.examples.labels and (encoder := ctx.settings.tune.encoder):
        try:
            found["encoder"] = score(classifiers.encoded(encoder, train, prompts))
        except (NestrlError, OSError, ValueError) as error:
            # The student is trained by now, and must not be lost for want of a rival.
            ctx.progress.say(f"no score for the sentence encoder {encoder}: {error}")
    return found
