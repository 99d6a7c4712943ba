"""What a tune returns, and the rows that it scored."""

from pathlib import Path
from typing import Literal

from nestrl.types.job import Prediction
from nestrl.types.results import Interval, Outcome
from nestrl.types.strict import Strict


class ScoredRow(Prediction):
    """A line of a tune's `predictions.jsonl`."""

    format: Literal[1] = 1
    place: str
    """Where the row is in its file."""
    prompt: str
    expected: str


class LabelErrors(Strict):
    label: str
    rows: int
    errors: int
    taken_for: dict[str, int]
    """The wrong answers, the commonest first."""


class FieldErrors(Strict):
    name: str
    """A field, a tag, a function, or `function.argument`."""
    rows: int
    """How often it was expected or given."""
    errors: int
    missing: int
    extra: int
    """These two are among the errors. The others have a wrong value, or wrong arguments."""


class TuneResult(Strict):
    """What came of a tune. Scores are on the sealed split, and null where not measured."""

    run_dir: Path | None = None
    rows: int
    inputs: tuple[str, ...]
    label: str
    labels: tuple[str, ...] | None
    """The possible answers, or null where they are free text."""
    scorer: str
    splits: dict[str, int]
    counts: dict[str, int]
    """What reading the file found: duplicates, cut rows and so on."""
    notes: tuple[str, ...]
    student: str
    planned_minutes: float | None = None
    outcome: Outcome | None = None
    cause: str | None = None
    pre: float | None = None
    post: float | None = None
    post_ci: Interval | None = None
    whole: float | None = None
    """The share of rows that are wholly right. `post` gives partial credit."""
    whole_ci: Interval | None = None
    f1: float | None = None
    """For tags, micro-averaged."""
    majority: float | None = None
    few_shot: float | None = None
    tfidf: float | None = None
    tfidf_f1: float | None = None
    encoder: float | None = None
    verdict: str | None = None
    errors_by_label: tuple[LabelErrors, ...] = ()
    errors_by_field: tuple[FieldErrors, ...] = ()
    errors_by_function: tuple[FieldErrors, ...] = ()
    errors_by_argument: tuple[FieldErrors, ...] = ()
    worst: tuple[ScoredRow, ...] = ()
    cost_usd: float | None = 0.0

    def rivals(self) -> dict[str, float]:
        """The scores that needed no tuning, by name."""
        scores = {
            "a sentence encoder with logistic regression": self.encoder,
            "TF-IDF with logistic regression": self.tfidf,
            "the few-shot student": self.few_shot,
            "the untrained student": self.pre,
            "the commonest answer": self.majority,
        }
        return {name: score for name, score in scores.items() if score is not None}
