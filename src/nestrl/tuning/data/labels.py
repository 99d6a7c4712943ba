"""Tell whether answers are classes or sets of tags, and give each one spelling."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence

from nestrl.tasks.scorers import as_tags
from nestrl.tuning.data.names import ANSWERS, CLASSES, NUMBER, folded, role_word

MAX_LABELS = 1_000
MAX_LABEL_CHARACTERS = 100
ODD_SHARE = 0.05
"""Up to this share of a file's answers are slips, which do not change what kind they all are."""
# What spreadsheets and pandas leave where there is no value.
_MISSING = re.compile(r"#(N/A|DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!)|nan|NaN|<NA>|")


def is_missing(cell: str) -> bool:
    return bool(_MISSING.fullmatch(cell.strip()))


def label_key(answer: str) -> str:
    """A key that `Card arrival.` shares with `card_arrival`, and `1.0` with `1`."""
    key = folded(answer)
    if NUMBER.fullmatch(key):
        return re.sub(r"(?<=\d)[.]0*$", "", key)
    return re.sub(r"(?<=\w)\.$", "", re.sub(r"(?<=[^\W\d])[-_](?=[^\W\d])", " ", key))


def are_classes(name: str, answers: Iterable[str]) -> bool:
    counts: Counter[str] = Counter()
    for answer, count in Counter(answers).items():
        counts[label_key(answer)] += count
        if len(counts) > MAX_LABELS:
            return False
    rows, kinds, role = counts.total(), len(counts), role_word(name)
    if not counts or sum(map(len, counts)) > MAX_LABEL_CHARACTERS * kinds:
        return False
    if all(key[0] + key[-1] in ("{}", "[]") for key in counts):
        return False
    if all(map(NUMBER.fullmatch, counts)):
        if not all(key.lstrip("-+").isdigit() for key in counts):
            return kinds <= 5 and 4 * kinds <= rows
        # Class numbers run without gaps; the results of sums do not, or are called answers.
        numbers = [float(key) for key in counts]
        numbered = max(numbers) - min(numbers) < 1.2 * kinds
        if role not in CLASSES and kinds > 10 and (not numbered or role in ANSWERS[:4]):
            return False
    if role in CLASSES:
        return kinds <= max(0.8 * rows, 10)
    return 2 * kinds <= rows and sum(count == 1 for count in counts.values()) <= rows / 5


def spellings(answers: Iterable[str], known: Sequence[str] = ()) -> dict[str, str]:
    """A map from each way that a label is written to its known or else its commonest spelling."""
    counts = Counter(answers)
    chosen = {label_key(label): label for label in known}
    for answer in sorted(counts, key=lambda a: (-counts[a], a != a.lower(), len(a), a)):
        key = label_key(answer)
        # Each format has its own way to write these.
        plain = key in ("true", "false") or NUMBER.fullmatch(key)
        chosen.setdefault(key, key if plain else answer)
    return {answer: chosen[label_key(answer)] for answer in counts}


def are_tags(name: str, prompts: Sequence[str], answers: Sequence[str]) -> bool:
    """Whether the answers of this column are sets of tags, and not sequences or phrases."""
    role, distinct = role_word(name), set(answers)
    has_lists = any(map(_is_list, distinct))
    if (role in ANSWERS and not has_lists) or any("{" in a or "[" in a[1:] for a in distinct):
        return False
    tags = {answer: tuple(as_tags(answer)) for answer in distinct}
    # A list with repeats is a sequence, such as a tag for each word.
    repeating = sum(len(set(tags[answer])) < len(tags[answer]) for answer in answers)
    if max(map(len, tags.values())) < 2 or repeating > ODD_SHARE * len(answers):
        return False
    if role in CLASSES and (has_lists or name.lower().endswith("s")):
        return True
    sets = set(map(frozenset, tags.values()))
    # "Food, drink" is one label, unless "drink, Food" is there too.
    if not has_lists and len(sets) == len(set(tags.values())):
        return False
    items = [tag for answer in answers for tag in tags[answer]]
    # Items that come from the input are being ranked or sorted.
    copied = sum(all(t in p for t in tags[a]) for p, a in zip(prompts, answers, strict=True))
    is_ranking = len(sets) == 1 or 2 * copied > len(answers) or all(map(NUMBER.fullmatch, items))
    return (role in CLASSES or not is_ranking) and are_classes(name, items)


def tags_in_order(answers: Sequence[str]) -> dict[str, str]:
    """Each answer with its tags sorted, as a JSON list or with the file's commonest separator."""
    tags = {answer: sorted(set(as_tags(answer))) for answer in set(answers)}
    if all(re.fullmatch(r"\[(\d{1,9}\b,? ?)*]", answer) for answer in tags):
        return {answer: f"[{', '.join(found)}]" for answer, found in tags.items()}
    if any(map(_is_list, tags)):
        return {answer: json.dumps(found, ensure_ascii=False) for answer, found in tags.items()}
    _, gap, _ = tag_marks(answers)
    return {answer: gap.join(found) or answer for answer, found in tags.items()}


def tag_marks(answers: Sequence[str]) -> tuple[str, str, str]:
    """What comes before, between and after the tags of these answers."""
    if any(map(_is_list, answers)):
        return "[", ", ", "]"
    gaps = Counter(gap for answer in answers for gap in re.findall(r" ?[,;|\n] ?", answer))
    return "", max(sorted(gaps), key=gaps.__getitem__, default=", "), ""


def _is_list(answer: str) -> bool:
    return answer[0] + answer[-1] == "[]"
