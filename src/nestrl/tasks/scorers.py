"""Scorers of an answer against the expected one. Workspaces get a copy of their source."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from decimal import Context, Decimal
from typing import Any

_DIGITS = re.compile(
    r"(?:(?<!\w)[.,])?\d+(?:[.,'\u2019]\d+|[ \xa0\u202f]\d{3}(?!\d))*(?:[eE][-+]?\d{1,3})?"
)
# In order, so that 1,224 is over a thousand, and 1224,5 and 0,125 have a decimal comma.
_NOTATIONS = (
    r"(\d*)(?:\.(\d+))?",
    r"((?!0)\d{1,3}(?:,\d\d)*(?:[,'\u2019\s]\d{3})+)(?:\.(\d+))?",
    r"(\d*|\d{1,3}(?:[.'\u2019\s]\d{3})+)(?:,(\d+))?",
)
_DASHES = re.compile("[\u2010-\u2013\u2212\ufe63\uff0d]")
_CURRENCIES = "$€£¥₹₩₽"
_MINUS = re.compile(
    rf"(?:-|^-\s|\b(?i:minus|negative)\s)(?:[A-Z]{{0,3}}[{_CURRENCIES}]\s?|[A-Z]{{3}}\s?)?$"
)
_POWERS = {"k": 3, "K": 3, "M": 6, "B": 9, "bn": 9, "thousand": 3, "million": 6, "billion": 9}
_TAG_FIELDS = ("tags", "labels", "categories", "topics", "intents")
CALL_START = "<tool_call>"
CALL_END = "</tool_call>"


def label(answer: str, expected: str) -> float:
    """The same label."""
    return float(answer.strip() == expected.strip())


def exact(answer: str, expected: str) -> float:
    """The same words, in any letter case and spacing."""
    return float(_words(answer) == _words(expected))


def numeric(answer: str, expected: str) -> float:
    """The same number, with or without a unit, and not in another currency."""
    given, wanted = as_number(answer), as_number(expected)
    signs = {sign for sign in f"{_CURRENCIES}%" if sign in answer + expected}
    return float(given is not None and given == wanted and len(signs) < 2)


def fields(answer: str, expected: str) -> float:
    """The share of the fields, of either JSON object, on which the two agree."""
    given, wanted = as_object(answer), as_object(expected)
    if given is None or wanted is None:
        return 0.0
    names = given.keys() | wanted.keys()
    try:
        agreed = sum(_same(given[k], wanted[k], k) for k in given.keys() & wanted.keys())
    except RecursionError:
        return 0.0
    return agreed / len(names) if names else 1.0


def tags(answer: str, expected: str) -> float:
    """The share of the tags, of either list, that both have, in any order."""
    given, wanted = (set(map(_words, as_tags(text))) for text in (answer, expected))
    if not wanted:
        return exact(answer, expected)
    return len(given & wanted) / len(given | wanted)


def calls(answer: str, expected: str) -> float:
    """The same calls, in any order. Each earns its share of a right name and right arguments.

    Where no call is right, any reply with none gets 1: words are not compared.
    """
    pairs = paired_calls(answer, expected)
    total = sum(_agreement(given, wanted) for given, wanted in pairs if given and wanted)
    return total / len(pairs) if pairs else float(CALL_START not in answer)


def paired_calls(answer: str, expected: str) -> list[tuple[Any, Any]]:
    """Each call that was made, with the closest expected one of its name. None is for no match."""
    given, wanted = dict(enumerate(as_calls(answer))), dict(enumerate(as_calls(expected)))
    matches = [(_agreement(given[a], wanted[b]), a, b) for a in given for b in wanted]
    pairs = []
    for share, a, b in sorted(matches, reverse=True):
        if share and a in given and b in wanted:
            pairs.append((given.pop(a), wanted.pop(b)))
    return pairs + [(c, None) for c in given.values()] + [(None, c) for c in wanted.values()]


def as_calls(text: str) -> list[dict[str, Any]]:
    """The calls in a reply, each with its `name` and its `arguments`."""
    found, at = [], 0
    while (at := text.find(CALL_START, at)) >= 0:
        at += len(CALL_START)
        while text[at : at + 1].isspace():
            at += 1
        try:
            call, at = json.JSONDecoder().raw_decode(text, at)
        except (ValueError, RecursionError):
            continue
        match call:
            case {"name": str(), "arguments": dict()}:
                found.append(call)
    return found


def _agreement(given: dict[str, Any], wanted: dict[str, Any]) -> float:
    if given["name"] != wanted["name"]:
        return 0.0
    ours, theirs = given["arguments"], wanted["arguments"]
    agreed = sum(_same(ours[k], theirs[k], k) for k in ours.keys() & theirs.keys())
    return (1 + agreed) / (1 + len(ours.keys() | theirs.keys()))


def as_number(text: str) -> Decimal | None:
    """The only number in `text`, with its sign."""
    text = _DASHES.sub("-", text).strip()
    parts = _DIGITS.split(text, maxsplit=2)
    if len(parts) != 2 or parts[1][:1].isnumeric() or set(parts[0]) & set("<>≤≥"):
        return None
    before, after = parts
    digits, _, exponent = text[len(before) : len(text) - len(after)].lower().partition("e")
    found = next(filter(None, (re.fullmatch(form, digits) for form in _NOTATIONS)), None)
    if found is None:
        return None
    # Accounts put a loss in brackets, or its sign last.
    is_loss = before.strip(f"{_CURRENCIES} ") + after.strip(f"{_CURRENCIES}% ") in ("()", "-")
    sign = "-" if is_loss or _MINUS.search(before[-20:]) else ""
    word = next(iter(re.findall(r"^(?:\s(?=\w\w))?(\w+)", after)), "")
    whole, power = re.sub(r"\D", "", found[1]), int(exponent or 0) + _POWERS.get(word, 0)
    number = Decimal(f"{sign}{whole}.{found[2] or 0}e{power}")
    # Past 15 digits a fraction is the noise of floating point, as in 0.30000000000000004.
    return Context(prec=max(15, len(whole) + 2)).plus(number)


def as_object(text: str) -> dict[str, Any] | None:
    """The JSON object that `text` is."""
    try:
        value = json.loads(text, parse_constant=lambda name: (name,))  # NaN equals itself
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def as_tags(text: str) -> list[str]:
    """The items of a list, as JSON or Python writes it, or between commas, semicolons or bars."""
    text = text.strip()
    if text[:1] + text[-1:] == "[]":
        with suppress(ValueError, RecursionError):
            if all(isinstance(item, str) for item in json.loads(text)):
                return [item.strip() for item in json.loads(text)]
        text = text[1:-1]
    items = re.findall(r""""([^"]*)"|'([^']*)'|([^,;|\s][^,;|\n]*)""", text)
    return ["".join(item).strip() for item in items]


def _words(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _same(given: Any, wanted: Any, name: str = "") -> bool:
    """Equality of JSON values, where `true` is not 1 and tags have no order."""
    if isinstance(given, dict) and isinstance(wanted, dict):
        return given.keys() == wanted.keys() and all(_same(given[k], wanted[k], k) for k in given)
    if isinstance(given, list) and isinstance(wanted, list):
        if name.lower() in _TAG_FIELDS and len(set(map(str, wanted))) == len(wanted):
            given, wanted = sorted(given, key=str), sorted(wanted, key=str)
        return len(given) == len(wanted) and all(map(_same, given, wanted))
    return bool(given == wanted) and isinstance(given, bool) == isinstance(wanted, bool)


SCORERS: dict[str, Callable[[str, str], float]] = {
    "label": label,
    "exact": exact,
    "numeric": numeric,
    "json": fields,
    "tags": tags,
    "calls": calls,
}
