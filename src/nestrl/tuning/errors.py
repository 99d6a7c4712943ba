"""Where a tuned student errs: by label, by field, or by function and argument."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from nestrl.tasks import scorers
from nestrl.tasks.calls import as_json
from nestrl.types.records import Json
from nestrl.types.tuning import FieldErrors, LabelErrors, ScoredRow

NO_CALL, _CALLED = "(no call)", "called"


class Field(NamedTuple):
    """A part of an answer beside what was expected, both as JSON. None is for an absent part."""

    name: str
    expected: str | None
    given: str | None
    differs: bool
    is_function: bool = False


def error_tables(rows: Sequence[ScoredRow], scorer: str) -> dict[str, Any]:
    """The fields of a tune's result that count its errors."""
    if scorer == "label":
        return {"errors_by_label": errors_by_label(rows)}
    fields = [field for row in rows for field in fields_of(row, scorer)]
    if scorer != "calls":
        return {"errors_by_field": _counted(fields)}
    return {
        "errors_by_function": _counted(field for field in fields if field.is_function),
        "errors_by_argument": _counted(field for field in fields if not field.is_function),
    }


def errors_by_label(rows: Sequence[ScoredRow]) -> tuple[LabelErrors, ...]:
    """Each label's errors, starting with the label that has most."""
    found = []
    for label, count in sorted(Counter(row.expected for row in rows).items()):
        wrong = Counter(row.answer or "" for row in rows if row.expected == label and row.score < 1)
        taken = dict(wrong.most_common())
        found.append(LabelErrors(label=label, rows=count, errors=wrong.total(), taken_for=taken))
    return tuple(sorted(found, key=lambda label: -label.errors))


def fields_of(row: ScoredRow, scorer: str) -> list[Field]:
    """An answer's fields, tags, or calls with their arguments. Other answers have none."""
    answers = row.answer or "", row.expected
    if scorer == "calls":
        return list(_calls(*answers))
    if scorer == "tags":
        ours, theirs = (dict.fromkeys(scorers.as_tags(text), True) for text in answers)
        return list(_compared(ours, theirs))
    given, wanted = map(scorers.as_object, answers)
    return [] if wanted is None else list(_compared(given or {}, wanted))


def tag_f1(answers: Sequence[str], expected: Sequence[str]) -> float:
    """The micro-averaged F1 of lists of tags."""
    pairs = [
        [set(scorers.as_tags(text)) for text in pair]
        for pair in zip(answers, expected, strict=True)
    ]
    total = sum(len(given) + len(wanted) for given, wanted in pairs)
    return 2 * sum(len(given & wanted) for given, wanted in pairs) / total if total else 1.0


def _calls(answer: str, expected: str) -> Iterator[Field]:
    pairs = scorers.paired_calls(answer, expected)
    if not any(wanted for _, wanted in pairs):
        yield Field(NO_CALL, "true", None if pairs else "true", bool(pairs), is_function=True)
    for given, wanted in pairs:
        name = (given or wanted)["name"]
        if given and wanted:
            own = list(_compared(given["arguments"], wanted["arguments"], f"{name}."))
            yield Field(name, _CALLED, _CALLED, any(one.differs for one in own), is_function=True)
            yield from own
        else:
            yield Field(name, wanted and _CALLED, given and _CALLED, True, is_function=True)


def _compared(given: Json, wanted: Json, prefix: str = "") -> Iterator[Field]:
    """The scorer says which fields differ, so that the counts match the score."""
    for name in wanted | given:
        alone = (as_json({name: side[name]} if name in side else {}) for side in (given, wanted))
        theirs, ours = (as_json(side[name]) if name in side else None for side in (wanted, given))
        yield Field(prefix + name, theirs, ours, scorers.fields(*alone) < 1)


def _counted(fields: Iterable[Field]) -> tuple[FieldErrors, ...]:
    by_name = defaultdict(list)
    for field in fields:
        by_name[field.name].append(field)
    found = [
        FieldErrors(
            name=name,
            rows=len(own),
            errors=sum(field.differs for field in own),
            missing=sum(field.given is None for field in own),
            extra=sum(field.expected is None for field in own),
        )
        for name, own in sorted(by_name.items())
    ]
    return tuple(sorted(found, key=lambda one: -one.errors))
