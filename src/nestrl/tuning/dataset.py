"""Read the user's files as four splits and a scorer.

The splits depend on the seed and on what the rows say, and not on their order or their file.
"""

import gc
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from hashlib import sha256
from itertools import chain
from pathlib import Path
from statistics import median
from typing import Literal

from nestrl.store.user_module import find_function
from nestrl.tasks.calls import as_json, in_order
from nestrl.tasks.rewarded_rows import JUDGE
from nestrl.tasks.scorers import SCORERS, as_number, as_object
from nestrl.tuning.data.cutting import TokenLimit
from nestrl.tuning.data.example import Example, Examples
from nestrl.tuning.data.examples import read_examples
from nestrl.tuning.data.labels import MAX_LABELS, ODD_SHARE
from nestrl.tuning.data.table import cell_text
from nestrl.tuning.data.unlabelled import read_unlabelled
from nestrl.tuning.request import Request
from nestrl.types.errors import UserError
from nestrl.types.records import Json, ToolSpec
from nestrl.types.settings import Settings

MAX_ANSWER_CHARACTERS = 2000
_MANY_WORDS = 8
# A code such as 007 is text, since 7 is not the same.
_AMOUNT = re.compile(r"(?!0\d)(?:[-+\u2212$€£¥₹%.,'\s\d]|(?<=\d)[eE](?=[-+]?\d))+")
# The recipe chooses nothing by the hidden score, so it sets aside only what an episode needs.
_RECIPE_ROWS = {"dev": 1, "hidden": 2}
_AGENT_DEV_ROWS, _AGENT_HIDDEN_SHARE, _AGENT_HIDDEN_ROWS = 3, 0.15, 200


@dataclass(frozen=True)
class Dataset:
    examples: Examples
    """The whole file. Its labels are None unless answers are restricted to them."""
    scorer: str
    splits: dict[str, list[Example]]
    notes: tuple[str, ...]
    max_tokens: int | None = None
    """The most tokens that a prompt may have, once the student is known."""
    max_chat_tokens: int | None = None
    tools: tuple[ToolSpec, ...] = ()
    schema: Json | None = None
    reward: Literal["rubric", "judge"] | None = None


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Pause the garbage collector, which would spend a quarter of the time walking the rows."""
    resume = gc.enable if gc.isenabled() else gc.disable
    gc.disable()
    try:
        yield
    finally:
        resume()


@_collector_paused()
def read_dataset(request: Request, settings: Settings, tokens: TokenLimit | None = None) -> Dataset:
    file, test, limits, schema = request.file, request.test, settings.tune, request.read_schema()
    reader: Callable[..., Examples] = read_unlabelled if request.reward else read_examples
    read = partial(reader, max_characters=limits.max_characters, tokens=tokens)
    if request.reward:
        examples = read(file, request.inputs)
        scorer = str(find_function("--rubric", request.rubric)) if request.rubric else JUDGE
    else:
        how = {"keep_order": request.scorer == "exact", "whole_chats": not request.tools}
        examples = read(file, request.inputs, request.label, **how)
        examples, scorer = _with_scorer(examples, request.scorer or "json" * bool(schema), file)
    _write_as_trained(examples, scorer, schema)
    rows = shuffled(examples.rows, settings.seed)
    notes, stratify = list(examples.notes), bool(examples.labels)
    if scorer == "exact" and median(len(row.answer.split()) for row in rows) > _MANY_WORDS:
        notes.append(
            "the answers are long, and the exact scorer gives 0 for any other wording; "
            "for a fairer score, give --scorer FILE.py:FUNC"
        )
    if test:
        held = read(test, like=examples)
        _require_readable(held, scorer, test)
        _write_as_trained(held, scorer, schema)
        notes += [f"{test.name}: {note}" for note in held.notes]
        taken, sealed = {row.key for row in held.rows}, held.rows
        rows = [row for row in rows if row.key not in taken and taken.isdisjoint(row.earlier)]
        if repeated := len(examples.rows) - len(rows):
            notes.append(f"{repeated} rows are also in {test.name}, so they are not trained on")
    else:
        shares = {"train": 1 - limits.sealed_share, "sealed": limits.sealed_share}
        parts = deal(rows, shares, stratify=stratify)
        rows, sealed = parts["train"], parts["sealed"]
    counts = _RECIPE_ROWS
    if not request.is_recipe:
        hidden = min(_AGENT_HIDDEN_ROWS, max(2, round(_AGENT_HIDDEN_SHARE * len(rows))))
        counts = {"dev": _AGENT_DEV_ROWS, "hidden": hidden}
    splits = _set_aside(rows, counts, stratify)
    splits["sealed"] = _sample(sealed, settings)
    if len(splits["sealed"]) < len(sealed):
        notes.append(
            f"{len(splits['sealed'])} of {len(sealed)} sealed rows are scored, drawn at random "
            "(tune.max_sealed_rows, tune.max_sealed_characters)"
        )
    if not all(splits.values()):
        apart = f" that are not in {test.name}" if test else ""
        raise UserError(f"{file}: too few different rows{apart} to train and score; add more")
    return Dataset(examples, scorer, splits, tuple(notes), schema=schema, reward=request.reward)


def _with_scorer(examples: Examples, scorer: str | None, file: Path) -> tuple[Examples, str]:
    answers = sorted({row.answer for row in examples.rows})
    if long := next((r for r in examples.rows if len(r.answer) > MAX_ANSWER_CHARACTERS), None):
        most = f"{MAX_ANSWER_CHARACTERS:,} characters"
        raise UserError(f"{file.parent / long.place}: {examples.label}: over {most}; shorten it")
    scorer = scorer or "calls" * examples.has_calls
    scorer = scorer or ("label" if examples.labels else _scorer_of(answers, examples.has_tags))
    if scorer not in SCORERS:
        cure = f"use {', '.join(SCORERS)} or FILE.py:FUNC"
        return examples, str(find_function("--scorer", scorer, cure))
    if scorer == "label" and len(answers) > MAX_LABELS:
        raise UserError(f"{file}: over {MAX_LABELS:,} labels; merge some, or use --scorer exact")
    _require_readable(examples, scorer, file)
    labels = examples.labels or tuple(answers) if scorer == "label" else None
    return replace(examples, labels=labels), scorer


def _require_readable(examples: Examples, scorer: str, file: Path) -> None:
    """Refuse a row that no answer could get right."""
    score = SCORERS.get(scorer)
    unread = {a for a in {row.answer for row in examples.rows} if score and not score(a, a)}
    if odd := next((row for row in examples.rows if row.answer in unread), None):
        raise UserError(
            f"{file.parent / odd.place}: {examples.label}: the {scorer} scorer cannot read "
            f"{odd.answer!r:.60}; mend it, or use another --scorer"
        )


def _write_as_trained(examples: Examples, scorer: str, schema: Json | None) -> None:
    """Give JSON answers the spacing and the order of fields that their grammar will enforce."""

    def rewritten(answer: str, own: Json) -> str:
        fields = as_object(answer)
        return answer if fields is None else cell_text(as_json(in_order(fields, own)))

    for row in examples.rows:
        if (own := (row.chat and row.chat.answer_schema) or schema) or scorer == "json":
            row.answer = rewritten(row.answer, own or {})
            for turn in row.chat.messages if row.chat else ():
                if turn["role"] == "assistant":
                    turn["content"] = rewritten(turn["content"], own or {})


def _scorer_of(answers: Sequence[str], has_tags: bool) -> str:
    if has_tags:
        return "tags"
    if all(_AMOUNT.fullmatch(answer) and as_number(answer) is not None for answer in answers):
        return "numeric"
    others = sum(as_object(answer) is None for answer in answers)
    return "json" if others <= ODD_SHARE * len(answers) else "exact"


def _set_aside(
    rows: Sequence[Example], counts: dict[str, int], stratify: bool
) -> dict[str, list[Example]]:
    """Deal out small splits. Duplicates move together, so one that gets none is owed more."""
    for factor in (1, 2, 4, 8, 16, 32):
        shares = {name: count * factor for name, count in counts.items()}
        shares["train"] = max(len(rows) // 2, len(rows) - sum(shares.values()), 1)
        if all((splits := deal(rows, shares, stratify=stratify)).values()):
            break
    return splits


def _sample(rows: Sequence[Example], settings: Settings) -> list[Example]:
    """A random sample of as many rows as the limits allow, in their own order."""
    limits, kept, characters = settings.tune, set(), 0
    for row in shuffled(rows, settings.seed + 1)[: limits.max_sealed_rows]:
        kept.add(id(row))
        read = "".join(one["content"] for one in row.chat.messages) if row.chat else row.prompt
        characters += len(read) + len(row.answer)
        if characters >= limits.max_sealed_characters:
            break
    return [row for row in rows if id(row) in kept]


def shuffled(rows: Iterable[Example], seed: int) -> list[Example]:
    """The rows in an order that the seed and their prompts give, with duplicates side by side."""

    def rank(row: Example) -> bytes:
        drawn = sha256(f"{seed} {row.key}".encode()).digest()
        return drawn + f"{row.answer}\0{row.prompt}".encode()

    return sorted(rows, key=rank)


def deal(
    rows: Sequence[Example], shares: Mapping[str, float], *, stratify: bool
) -> dict[str, list[Example]]:
    """Deal shuffled rows to the named splits, in proportion to `shares`, and keep their order.

    Duplicates stay together. With `stratify` each split gets its share of each answer,
    and `train` has every answer at least once.
    """
    answers = [row.answer for row in rows]
    # The size of each group of duplicates, by the position where it starts.
    strata: dict[str, dict[int, int]] = defaultdict(dict)
    key = None
    for n, row in enumerate(rows):
        if row.key != key:
            key, start, stratum = row.key, n, strata[row.answer if stratify else ""]
        stratum[start] = n + 1 - start
    total = sum(shares.values())
    weights = [(name, shares[name] / total) for name in sorted(shares) if shares[name]]
    unseen = set(answers) if stratify and shares.get("train") else set()
    sizes, homes, dealt = dict.fromkeys(shares, 0), [""] * len(rows), 0
    # What a split is owed carries over from one answer to the next, so rare ones add up too.
    for start, size in chain(*(stratum.items() for stratum in strata.values())):
        dealt += size
        home, most = "", -1.0
        for name, weight in weights:
            if (owed := weight * dealt - sizes[name]) > most:
                home, most = name, owed
        if not unseen.isdisjoint(theirs := answers[start : start + size]):
            home, unseen = "train", unseen.difference(theirs)
        homes[start : start + size] = [home] * size
        sizes[home] += size
    splits: dict[str, list[Example]] = {name: [] for name in shares}
    for row, home in zip(rows, homes, strict=True):
        splits[home].append(row)
    return splits
