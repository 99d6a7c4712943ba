"""A task: one assignment from a family, or from a user's rows."""

import json
import re
from pathlib import Path
from typing import Literal

from pydantic import Field

from nestrl.types.records import Chat, Json, ToolSpec
from nestrl.types.strict import Strict
from nestrl.types.training import StudentSize

Split = Literal["dev", "hidden", "sealed"]


def split_version(reference: str) -> tuple[str, str]:
    """A family's reference without its `#VERSION`, and that version, which may be empty."""
    found = re.fullmatch(r"(.*)#([0-9a-f]{20})", reference, re.DOTALL)
    return (found[1], found[2]) if found else (reference, "")


def is_generated(reference: str) -> bool:
    """Whether a reference is `generated:N`, which is as much nestrl's own as a built-in name."""
    return bool(re.fullmatch(r"generated:[0-9]{1,9}", reference))


class Students(Strict):
    small: str = "nano-small"
    large: str = "nano-large"


class Constraints(Strict):
    students: tuple[StudentSize, ...] = Field(("small", "large"), min_length=1)
    max_steps: int = Field(20, ge=1, le=100_000)
    max_batch_size: int = Field(64, ge=2, le=4096)
    max_lora_rank: int = Field(16, ge=1, le=256)
    allowance: float = Field(1e11, gt=0)
    """Work that a job may do, in rollout tokens times student parameters."""
    # Keys that most tasks leave alone are not stored, so they are no part of those jobs' names.
    max_supervised_steps: int = Field(0, ge=0, le=1_000_000, exclude_if=lambda steps: not steps)
    """The most steps of SFT. Zero allows GRPO only."""
    max_experiments: int = Field(0, ge=0, le=64, exclude_if=lambda count: not count)
    """Jobs that the agent may try, out of the one allowance, before it submits."""
    shows_baselines: bool = Field(True, exclude_if=lambda shows: shows)
    """Whether the agent has the tool `get_baseline_scores`."""


class SplitSizes(Strict):
    dev: int = Field(64, ge=1, le=1000)
    hidden: int = Field(128, ge=1, le=10_000)
    sealed: int = Field(256, ge=1, le=10_000)


class CallLimits(Strict):
    """Limits on calls to the user's own tools and scorer."""

    seconds: float = Field(20.0, gt=0, le=3600)
    """The time that one call may take."""
    max_calls: int = Field(5000, ge=1)
    """Different calls that a search for solutions may make, and a job as many again."""
    result_characters: int = Field(600, ge=1, le=2000)
    """The length at which a result is cut."""


class Replies(Strict):
    """How a tuned student replies in plain text, and what it reads beside a row's prompt.

    Schemas are kept as JSON text, since a task must be hashable.
    """

    reads_chats: bool = False
    """Whether it learnt from whole conversations, and not from a table's cells."""
    reads_system: bool = False
    max_chat_tokens: int = Field(2048, ge=1)
    functions: tuple[str, ...] = ()
    """The functions that the training rows offer most often."""
    shows_schemas: bool = False
    """Whether the prompt gives each function's schema. Its name is enough for a common one."""
    answer_schema: str | None = None
    tags: tuple[str, ...] = ()
    """The only tags that it can give, as they are written."""
    tag_marks: tuple[str, str, str] = ("", ", ", "")
    """What comes before, between and after the tags."""
    reward: Literal["rubric", "judge"] | None = None
    """What scores a reply where the rows have no answers. A problem's `answer` is then JSON, with
    the row's other columns."""
    max_tokens: int | None = Field(None, ge=1)
    """The length of a reply, where no answer shows it."""

    def offered(self, chat: Chat | None) -> list[Json]:
        """The functions that a chat offers. A plain prompt gets all the common ones."""
        known = {function["name"]: function for function in map(json.loads, self.functions)}
        given = chat.functions if chat else known
        return [known[one] if isinstance(one, str) else one for one in given]


class Rows(Strict):
    """A description of a user's rows. It travels with jobs, so it holds no hidden or sealed row."""

    folder: Path
    """The folder of `config.toml`, `train.jsonl` and a JSON Lines file for each split."""
    inputs: tuple[str, ...]
    label: str
    """The names of the input columns, and of the answer's."""
    max_characters: int
    max_tokens: int | None = Field(None, ge=1, exclude_if=lambda tokens: tokens is None)
    """The most tokens of an input. A tune with no such limit keeps only a long input's start."""
    labels: tuple[str, ...] | None = None
    """The only answers that the student can give when it is scored."""
    longest_answer: str = ""
    """The longest answer of the training rows, which sets the length of a turn."""
    scorer: str
    """A built-in scorer's name, or `FILE.py:FUNC`."""
    tools_file: Path | None = None
    tools: tuple[ToolSpec, ...] = ()
    calls: CallLimits = CallLimits()
    shots: tuple[tuple[str, str], ...] = ()
    """Solved training rows to show in every prompt, as roles and contents."""
    replies: Replies | None = Field(None, exclude_if=lambda replies: replies is None)
    """Without it, the student calls `answer(value)`, as it does after a tools file's calls."""


class Task(Strict):
    format: Literal[1] = 1
    name: str = Field(pattern=r"^\w[\w.-]{0,79}$")
    family: str
    level: int = Field(ge=1)
    description: str = Field(max_length=10_000)
    constraints: Constraints
    splits: SplitSizes
    packages: tuple[str, ...] = ()
    """Installed packages that workspace code may import, beside the standard library."""
    rows: Rows | None = Field(None, exclude_if=lambda rows: rows is None)
    students: Students | None = Field(None, exclude_if=lambda students: students is None)
    """Its own students, in place of the profile's."""
    salt: str | None = Field(None, min_length=1, exclude_if=lambda salt: salt is None)
    """What its splits are drawn from, in place of the home's secret. They are then public."""

    def students_under(self, profiles: Students) -> Students:
        return self.students or profiles

    @property
    def named_code(self) -> list[str]:
        """The files and libraries that using the task would run. Nothing is run to list them."""
        rows = self.rows
        # A plain name is a built-in family or scorer, or a family that the user installed.
        names = [split_version(self.family)[0], *([rows.scorer] if rows else [])]
        files = [str(rows.tools_file)] if rows and rows.tools_file else []
        return [name for name in names if not (name.isidentifier() or is_generated(name))] + files
