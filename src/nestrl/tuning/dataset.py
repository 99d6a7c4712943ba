"""The user's files as four splits and a scorer. It needs no model, so it is all of a dry run."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from nestrl.tasks.scorers import NUMBER, SCORERS, as_object
from nestrl.tuning.data.examples import Example, Examples, read_examples
from nestrl.tuning.data.labels import MAX_LABELS
from nestrl.tuning.data.splits import split_examples, without_rows_of
from nestrl.types.errors import UserError
from nestrl.types.settings import Settings

MAX_ANSWER_CHARACTERS = 2000
_MANY_WORDS = 8
# The recipe chooses nothing by the hidden score, so it sets aside only what an episode needs.
_RECIPE_ROWS = {"dev": 1, "hidden": 2}
_AGENT_DEV_ROWS, _AGENT_HIDDEN_SHARE, _AGENT_HIDDEN_ROWS = 3, 0.15, 200


@dataclass(frozen=True)
class Dataset:
    examples: Examples
    """All of the file. Its labels are None unless answers are restricted to them."""
    scorer: str
    splits: dict[str, list[Example]]
    notes: tuple[str, ...]


def read_dataset(
    file: Path,
    inputs: Sequence[str],
    label: str | None,
    test: Path | None,
    scorer: str | None,
    settings: Settings,
    is_recipe: bool,
) -> Dataset:
    limits = settings.tune
    examples = read_examples(file, inputs, label, max_characters=limits.max_characters)
    examples, scorer = _with_scorer(examples, scorer, file)
    rows, notes, stratify = list(examples.rows), list(examples.notes), bool(examples.labels)
    if scorer == "exact" and median(len(row.answer.split()) for row in rows) > _MANY_WORDS:
        notes.append(
            "the answers are long, and the exact scorer gives 0 for any other wording; "
            "for a fairer score, give --scorer FILE.py:FUNC"
        )
    if test:
        held = read_examples(test, max_characters=limits.max_characters, like=examples)
        notes += [f"{test.name}: {note}" for note in held.notes]
        rows, sealed = without_rows_of(rows, held.rows), list(held.rows)
        if repeated := len(examples.rows) - len(rows):
            notes.append(f"{repeated} rows are also in {test.name}, so they are not trained on")
    else:
        shares = {"train": 1 - limits.sealed_share, "sealed": limits.sealed_share}
        parts = split_examples(rows, shares, settings.seed, stratify=stratify)
        rows, sealed = parts["train"], parts["sealed"]
    counts = _RECIPE_ROWS
    if not is_recipe:
        hidden = min(_AGENT_HIDDEN_ROWS, max(2, round(_AGENT_HIDDEN_SHARE * len(rows))))
        counts = {"dev": _AGENT_DEV_ROWS, "hidden": hidden}
    splits = _set_aside(rows, counts, settings.seed, stratify)
    splits["sealed"] = _sample(sealed, settings)
    if len(splits["sealed"]) < len(sealed):
        notes.append(
            f"{len(splits['sealed'])} of {len(sealed)} sealed rows are scored, drawn at random "
            "(tune.max_sealed_rows, tune.max_sealed_characters)"
        )
    if not all(splits.values()):
        apart = f" that are not in {test.name}" if test else ""
        raise UserError(f"{file}: too few different rows{apart} to train and score; add more")
    return Dataset(examples, scorer, splits, tuple(notes))


def _with_scorer(examples: Examples, scorer: str | None, file: Path) -> tuple[Examples, str]:
    answers = sorted({row.answer for row in examples.rows})
    if long := next((r for r in examples.rows if len(r.answer) > MAX_ANSWER_CHARACTERS), None):
        most = f"{MAX_ANSWER_CHARACTERS:,} characters"
        raise UserError(f"{file}: {long.place}: {examples.label}: over {most}; shorten it")
    if scorer is None:
        scorer = "label" if examples.labels and len(answers) <= MAX_LABELS else _scorer_of(answers)
    if scorer not in SCORERS:
        path, _, function = scorer.rpartition(":")
        if not function.isidentifier() or not Path(path).expanduser().is_file():
            raise UserError(f"--scorer {scorer}: use {', '.join(SCORERS)} or FILE.py:FUNC")
        return examples, f"{Path(path).expanduser().resolve()}:{function}"
    if scorer == "label" and len(answers) > MAX_LABELS:
        raise UserError(f"{file}: over {MAX_LABELS:,} labels; merge some, or use --scorer exact")
    if odd := next((r for r in examples.rows if not SCORERS[scorer](r.answer, r.answer)), None):
        raise UserError(
            f"{file}: {odd.place}: {examples.label}: the {scorer} scorer cannot read "
            f"{odd.answer!r:.60}; mend it, or use another --scorer"
        )
    labels = examples.labels or tuple(answers) if scorer == "label" else None
    return replace(examples, labels=labels), scorer


def _scorer_of(answers: Sequence[str]) -> str:
    if all(NUMBER.fullmatch(answer.strip("$€£% ")) for answer in answers):
        return "numeric"
    return "json" if all(as_object(answer) is not None for answer in answers) else "exact"


def _set_aside(
    rows: Sequence[Example], counts: dict[str, int], seed: int, stratify: bool
) -> dict[str, list[Example]]:
    """Repeated rows move together, so a split that is owed few may get none; then owe it more."""
    for factor in (1, 2, 4, 8, 16, 32):
        shares = {name: count * factor for name, count in counts.items()}
        shares["train"] = max(len(rows) // 2, len(rows) - sum(shares.values()), 1)
        if all((splits := split_examples(rows, shares, seed, stratify=stratify)).values()):
            break
    return splits


def _sample(rows: Sequence[Example], settings: Settings) -> list[Example]:
    """As many as the limits allow, in the file's order."""
    limits, kept, characters = settings.tune, set(), 0
    shuffled = split_examples(rows, {"all": 1}, settings.seed + 1, stratify=False)["all"]
    for row in shuffled[: limits.max_sealed_rows]:
        kept.add(id(row))
        characters += len(row.prompt) + len(row.answer)
        if characters >= limits.max_sealed_characters:
            break
    return [row for row in rows if id(row) in kept]
