"""The base of every validated record, and the checks that make text from outside safe to keep."""

import difflib
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from nestrl.types.errors import UserError

MAX_DEPTH = 50
"""How deep tables and lists may nest. Python's own limit varies with the depth of the stack."""
TOO_DEEP = f"nested too deeply; the limit is {MAX_DEPTH} levels"

STORED = "stored"
"""The context in which a record is validated if nestrl wrote it, in this release or another."""

Record = TypeVar("Record", bound=BaseModel)


class Strict(BaseModel):
    """A record that is frozen, holds only finite numbers, and refuses unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _is_no_stray_boolean(cls, value: Any, info: ValidationInfo) -> Any:
        """Refuse a boolean for another type, since Python would read `false` as 0."""
        if (
            isinstance(value, bool)
            and cls.model_fields[str(info.field_name)].annotation is not bool
        ):
            raise ValueError("takes no true or false")
        return value


class Extended(Strict):
    """Settings that have gained a key whose default is not what earlier releases did."""

    earlier: ClassVar[Mapping[str, object]]
    """What those releases did. Stored settings name every key, so one that is missing is this."""

    @model_validator(mode="before")
    @classmethod
    def _keeps_what_it_ran_with(cls, fields: Any, info: ValidationInfo) -> Any:
        is_stored = info.context == STORED and isinstance(fields, dict)
        return {**cls.earlier, **fields} if is_stored else fields


def validated(model: type[Record], fields: Any, prefix: str = "") -> Record:
    """A user's fields as a record. The message of a refusal starts with `prefix`."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise UserError(prefix + explain(error, model)) from None


def explain(error: ValidationError, model: type[BaseModel]) -> str:
    """The first problem of `error` as `field: cause`, with a cure for unknown keys."""
    first = error.errors()[0]
    # Each option of a union adds its own name, such as `literal['a','b']`.
    field = ".".join(str(part) for part in first["loc"] if not str(part).startswith("literal["))
    if first["type"] == "extra_forbidden":
        known = _keys_beside(model, first["loc"])
        close = difflib.get_close_matches(str(first["loc"][-1]).lower(), known, n=1)
        cure = f"did you mean {close[0]}?" if close else f"use one of {', '.join(known)}"
        return f"{field}: unknown key; {cure}"
    if first["type"] == "missing":
        return f"{field}: missing; add it"
    cause = first["msg"].removeprefix("Value error, ")
    if first["type"] != "value_error":
        cause = f"{cause[0].lower()}{cause[1:]}, not {first['input']!r:.60}"
    return f"{field}: {cause}" if field else cause


def _keys_beside(model: type[BaseModel], location: tuple[int | str, ...]) -> list[str]:
    for part in location[:-1]:
        if part in model.model_fields:
            annotation = model.model_fields[str(part)].annotation
            for option in (annotation, *get_args(annotation)):
                if isinstance(option, type) and issubclass(option, BaseModel):
                    model = option
    return list(model.model_fields)


def is_deeper(value: object, levels: int) -> bool:
    """Whether its tables and lists nest over so many levels. `[]` is one."""
    items = [value]
    for _ in range(levels + 1):
        nested = [v for v in items if isinstance(v, dict | list)]
        if not nested:
            return False
        items = [v for part in nested for v in (part.values() if isinstance(part, dict) else part)]
    return True


def with_texts(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with each of its texts changed, keys included."""
    if isinstance(value, dict):
        return {change(str(key)): with_texts(item, change) for key, item in value.items()}
    if isinstance(value, list):
        return [with_texts(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def storable(value: Any) -> Any:
    """Return a value parsed from outside, or raise `ValueError` if it cannot be written again."""
    if is_deeper(value, MAX_DEPTH):
        raise ValueError(TOO_DEEP)
    try:
        json.dumps(value, ensure_ascii=False, default=str).encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"{error.object[error.start]!r} is no character; remove it") from None
    except ValueError:
        raise ValueError("a number has thousands of digits; shorten it") from None
    return value


def digest(value: Any) -> str:
    """A short, stable name for JSON content."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def printable(text: str) -> str:
    """The text without control characters, so that a model cannot steer the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else " " for c in text)


def one_line(text: str, width: int = 300) -> str:
    """Text from outside as one short line that is safe for a terminal."""
    line = " ".join(printable(text[:2000]).split())
    return line if len(line) <= width else f"{line[: width - 3]}..."


def encodable(text: str) -> str:
    """Replace any half of a surrogate pair, which JSON can spell and UTF-8 cannot."""
    return text.encode(errors="replace").decode()
