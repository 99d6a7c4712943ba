"""What the user asks of a tune: its files, columns and models, and where its rows would be sent."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from nestrl.compute.provider import find_provider
from nestrl.outer.agents import tinker_path
from nestrl.store.documents import read_document
from nestrl.types.errors import UserError
from nestrl.types.records import Json
from nestrl.types.settings import Settings


@dataclass(frozen=True)
class Request:
    file: Path
    inputs: Sequence[str] = ()
    label: str | None = None
    test: Path | None = None
    scorer: str | None = None
    schema: Path | None = None
    rubric: str | None = None
    judge: str | None = None
    tools: Path | None = None
    examples: Path | None = None
    teacher: str | None = None
    agent: str | None = None
    model: str | None = None
    base_url: str | None = None

    def __post_init__(self) -> None:
        if (self.teacher or self.examples) and not self.tools:
            raise UserError("--teacher and --examples show how to use tools; give --tools too")
        for flag, path in (("--tools", self.tools), ("--examples", self.examples)):
            if path and not path.exists():
                raise UserError(f"{flag} {path}: no such file; check the path")
        if self.agent and self.model:
            raise UserError("give one of --agent and --model, not both")
        if self.base_url and not (self.model or self.teacher or self.judge):
            raise UserError("--base-url goes with --model, --teacher or --judge")
        if self.rubric and self.judge:
            raise UserError("give one of --rubric and --judge, not both")
        for name in ("label", "scorer", "schema", "tools") if self.reward else ():
            if getattr(self, name):
                raise UserError(f"--{self.reward} scores plain replies itself; leave out --{name}")
        if self.schema and self.tools:
            raise UserError("--schema: a student with --tools answers in a call; leave one out")

    @property
    def reward(self) -> Literal["rubric", "judge"] | None:
        return "rubric" if self.rubric else "judge" if self.judge else None

    def read_schema(self) -> Json | None:
        """The JSON schema of the answers, bare or as a request's `response_format` holds it."""
        if self.schema is None:
            return None
        found = read_document(self.schema)
        for wrapper in ("json_schema", "schema"):
            found = found[wrapper] if isinstance(found.get(wrapper), dict) else found
        if not ({"properties", "$ref", "anyOf"} & found.keys() or found.get("type") == "object"):
            raise UserError(f"{self.schema}: not the JSON schema of an object; list its properties")
        return found

    @property
    def is_recipe(self) -> bool:
        return self.model is None and self.agent in (None, "recipe")

    def notice(self, settings: Settings, home: str | Path) -> str | None:
        """The sentence that the user must agree to, if rows would leave this machine."""
        # Without any password or query, which a wrong URL may hold.
        address = (self.base_url or "OpenRouter").split("://")[-1].rpartition("@")[2]
        host = address.split("/")[0].split("?")[0]
        models = (self.model, self.teacher, self.judge)
        places = [f"{name} at {host}" for name in models if name is not None]
        if self.agent and tinker_path(home, self.agent):
            places.append(f"{self.agent} on Tinker")
        if rented := find_provider(settings.compute).rented:
            places.append(rented)
        results = ", and your tools' results," if self.tools else ""
        notice = f"Rows of {self.file.name}{results} will be sent to {' and '.join(places)}"
        return notice if places else None
