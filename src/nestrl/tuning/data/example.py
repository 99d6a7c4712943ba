"""One row to learn from or to score on, all of a file's rows, and what reading them found."""

from collections.abc import Mapping
from dataclasses import dataclass

from nestrl.tuning.data.names import counted
from nestrl.types.records import Chat

RARE_BELOW = 5
# Each count's name, and its note. `{}` is a number of rows.
FINDINGS = {
    "no_input": "left out {} with no input",
    "no_label": "left out {} with no label",
    "cut": "cut the middle out of {} with over {limit}",
    "respelled": "merged the label of {} with one that differs only in case or spacing",
    "duplicates": "found {} repeating an earlier input; copies stay in one split",
    "conflicts": "found {} whose input has another label elsewhere",
    "rare": f"found {{}} whose label has under {RARE_BELOW} examples",
    "unknown_label": "found {} whose label is not in the training file",
}
Findings = dict[str, list[str]]
"""The places of the rows that each finding is about."""


@dataclass(slots=True)
class Example:
    prompt: str
    answer: str
    place: str
    key: str
    """The folded prompt, which duplicates share."""
    chat: Chat | None = None
    """What the student reads, if the row is a chat."""
    earlier: tuple[str, ...] = ()
    """The keys of the shorter chats whose answers this one holds."""


@dataclass(frozen=True)
class Examples:
    inputs: tuple[str, ...]
    label: str
    rows: list[Example]
    labels: tuple[str, ...] | None
    """The classes, or None where the answers are free text, numbers or JSON."""
    notes: tuple[str, ...]
    counts: dict[str, int]
    has_tags: bool = False
    has_calls: bool = False

    @property
    def are_chats(self) -> bool:
        return self.rows[0].chat is not None


def note_on(finding: str, places: list[str], **more: str) -> str:
    """A note that counts the rows, and gives the first few. `{}` stands for their number."""
    note = finding.format(counted(len(places), "row"), **more)
    return f"{note} ({', '.join(places[:3])}{', ...' * (len(places) > 3)})"


def notes_on(found: Mapping[str, list[str]], limit: str) -> list[str]:
    return [note_on(FINDINGS[name], rows, limit=limit) for name, rows in found.items() if rows]
