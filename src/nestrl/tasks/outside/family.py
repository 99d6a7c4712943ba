"""What the families of other libraries share."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import Field, JsonValue

from nestrl.sandbox.process import User
from nestrl.tasks.family import Family
from nestrl.types.strict import Strict

MAX_PROMPT_CHARACTERS = 16_000
SANDBOXED = Path(__file__).with_name("sandboxed")
"""Files that are copied into workspaces. nestrl never imports them."""


class Choices(Strict):
    """The keys that a task file has for such a family alone."""

    options: dict[str, JsonValue] = {}
    """The generator's or taskset's own."""
    max_tokens: int | None = Field(None, ge=1, le=8192)
    """For one turn of the student."""


class TasksetChoices(Choices):
    max_turns: int | None = Field(None, ge=1, le=64)
    answer_field: str | None = None
    """The field of a task's data that holds a right answer."""
    max_reward: float | None = Field(None, gt=0)
    """The reward that scores 1."""
    trust_runtime: bool = False
    """Lets the taskset's own code start programs, which are not confined."""


@dataclass(frozen=True, kw_only=True)
class OutsideFamily(Family):
    choices: Choices
    version: str
    """A hash of all else that problems and scores depend on, such as the library's version."""
    guide: str
    """What the agent is told of the eval and of the files below."""
    files: Mapping[str, str] = field(hash=False)
    """A workspace's `generator.py`, `terms.py` and `tools.py`, and any data."""
    packages: tuple[str, ...] = ()
    """What those files import."""
    hidden_packages: tuple[str, ...] = ()
    """What they must never be allowed to."""
    preamble: tuple[tuple[str, str], ...] | None = None
    """If set, these messages come before the prompt, and the whole reply is the answer."""
    has_answers: bool = True
    """Whether a problem's `answer` is a right one, and not only a name for the problem."""
    turns: int = 1
    most_problems: int | None = None
    """What one split can surely hold, if the problems run out."""

    @property
    def reference(self) -> str:
        """It holds the choices, so a worker finds the same family from the task alone."""
        chosen = self.choices.model_dump(mode="json", exclude_defaults=True)
        return f"{self.name}{json.dumps(chosen, sort_keys=True) if chosen else ''}#{self.version}"

    def max_turns(self, level: int) -> int:
        return self.turns

    def for_workspace(self) -> User | None:
        """Answers what sandboxed code asks of the `user` module."""
        return None


def sandboxed(name: str, **constants: Any) -> str:
    """A file for a workspace, with new values for some of its constants."""
    text = (SANDBOXED / name).read_text("utf-8")
    for constant, value in constants.items():
        (line,) = re.findall(rf"^{constant}\b.*$", text, re.MULTILINE)
        text = text.replace(line, f"{constant} = {value!r}", 1)
    return text
