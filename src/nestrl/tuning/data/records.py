"""JSON and JSON Lines, in the shapes that pandas, Hugging Face and chat APIs write."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from nestrl.store.documents import strict_json, unique_fields
from nestrl.tuning.data.grid import MAX_ROWS, Grid, cell_text, check_size, filled_lines
from nestrl.tuning.data.names import counted, listed, plain_name, role_word
from nestrl.types.errors import UserError
from nestrl.types.strict import MAX_DEPTH, is_deeper

Records = list[tuple[str, Any]]
_BETWEEN = re.compile(r"(?:[\s,]+|(?://|#).*)*+")
_CHAT_FIELDS = ("messages", "conversation", "conversations", "chat", "prompt", "completion")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}


def is_json(path: Path, text: str) -> bool:
    """By content, since suffixes are often wrong. A CSV can begin with `[urgent]` too."""
    start = text[_skip(text, 0) :][:1000]
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return start.startswith(("{", "[", '"')) and not re.match(r'"[^"\n]*"[,;\t]', start)
    return "\t" not in start.partition("\n")[0] and bool(re.match(r'\{\s*"|\[\s*[\[{"]', start))


def read_records(path: Path, text: str) -> Grid:
    notes: list[str] = []
    records = _values(path, text)
    if len(records) == 1:
        records = _unwrap(path, *records[0], notes)
    if not any(isinstance(record, dict) for _, record in records):
        rows = ((place, row if isinstance(row, list) else [row]) for place, row in records)
        lines = filled_lines(path, ((place, _cells(path, place, row)) for place, row in rows))
        plain = not any(isinstance(record, list) for _, record in records)
        return Grid(lines, ["text"] if plain else None, notes=notes)

    names: dict[str, str] = {}
    objects = []
    for place, record in records:
        if record is None:
            continue
        if not isinstance(record, dict):
            raise UserError(f"{path}:{place}: not an object like the other rows; mend or remove it")
        _check_depth(path, place, record.values())
        fields = _with_chat_fields(record)
        by_name = {names.setdefault(plain_name(k), k): value for k, value in fields.items()}
        if len(by_name) < len(fields):
            raise UserError(f"{path}:{place}: two fields differ only in spelling; rename one")
        objects.append((place, by_name))
        check_size(path, len(records), len(names))
    header = list(names.values())
    cells = ((place, [cell_text(row.get(k)) for k in header]) for place, row in objects)
    return Grid(filled_lines(path, cells), [cell_text(name) for name in header], notes=notes)


def _skip(text: str, at: int) -> int:
    gap = _BETWEEN.match(text, at)
    return gap.end() if gap else at


def _values(path: Path, text: str) -> Records:
    """Every top-level value with its line: one for JSON, many for JSON Lines."""
    decoder = json.JSONDecoder(object_pairs_hook=unique_fields, strict=False)
    values: Records = []
    line, counted_to, at, mended = 1, 0, 0, False
    while (at := _skip(text, at)) < len(text) and len(values) <= MAX_ROWS + 1:
        line, counted_to = line + text.count("\n", counted_to, at), at
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            if not mended:  # only when needed, as it is slow
                text, mended = text[:at] + strict_json(text[at:]), True
                continue
            # A line cut short is noticed only on the next one.
            where = line if values else error.lineno
            raise UserError(f"{path}:{where}: not valid JSON ({error.msg}); mend it") from None
        except ValueError as error:
            raise UserError(f"{path}:{line}: {error}") from None
        except RecursionError:
            raise _too_deep(path, str(line)) from None
        values.append((str(line), value))
    return values


def _unwrap(path: Path, place: str, value: Any, notes: list[str]) -> Records:
    """The rows inside a file's only value."""
    if isinstance(value, dict) and not any(map(_is_chat, value.items())):
        parts = list(value.values())
        tables = [
            k for k, v in value.items() if isinstance(v, list) and v and type(v[0]) in (dict, list)
        ]
        columns = any(map(role_word, value))
        if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
            value = [value["columns"], *value["data"]]
        elif tables and not (len(parts) > 1 and all(map(role_word, value))):
            name = "train" if "train" in tables else max(tables, key=lambda k: len(value[k]))
            if others := [k for k in tables if k != name]:
                rows = counted(len(value[name]), "row")
                notes.append(f"read the {rows} under {name!r}, and not {listed(others)}")
            value = [r.get("row", r) if isinstance(r, dict) else r for r in value[name]]
        elif parts and all(isinstance(part, list) for part in parts):
            if columns and len({len(part) for part in parts}) == 1:
                value = [dict(zip(value, row, strict=True)) for row in zip(*parts, strict=True)]
            elif all(map(role_word, value)):
                raise UserError(f"{path}: the lists {listed(list(value))} differ in length")
            else:
                value = [{"text": x, "label": k} for k, texts in value.items() for x in texts]
        elif parts and all(isinstance(part, dict) for part in parts):
            keys = dict.fromkeys(key for part in parts for key in part)
            if all(key.isdigit() for key in keys):  # what pandas writes unless told otherwise
                check_size(path, len(keys), len(parts))
                parts = [{name: part.get(key) for name, part in value.items()} for key in keys]
            value = parts
    if isinstance(value, list):
        return [(f"item {number}", row) for number, row in enumerate(value, 1)]
    return [(place, value)]


def _is_chat(field: tuple[str, Any]) -> bool:
    name, value = field
    if not (isinstance(value, list) and value and name.lower() in _CHAT_FIELDS):
        return False
    return all(isinstance(turn, dict) and isinstance(_role(turn), str) for turn in value)


def _role(turn: dict[str, Any]) -> Any:
    return turn.get("role", turn.get("from"))


def _role_and_text(turn: dict[str, Any]) -> tuple[str, str]:
    role, said = _role(turn).lower(), turn.get("content", turn.get("value"))
    if isinstance(said, list):
        said = "\n".join(str(p.get("text", "")) for p in said if isinstance(p, dict))
    return _ROLES.get(role, role), cell_text(said)


def _with_chat_fields(record: dict[str, Any]) -> dict[str, Any]:
    """A conversation becomes `system`, `prompt` and, from its last turn, `answer`."""
    chats = dict(filter(_is_chat, record.items()))
    if not chats:
        return record
    fields = {name: value for name, value in record.items() if name not in chats}
    turns = [_role_and_text(turn) for chat in chats.values() for turn in chat]
    if turns[0][0] == "system":
        fields["system"] = turns.pop(0)[1]
    answer = {"answer": turns.pop()[1]} if turns and turns[-1][0] == "assistant" else {}
    spoken = "\n".join(f"{role}: {said}" for role, said in turns)
    return answer | fields | {"prompt": turns[0][1] if len(turns) == 1 else spoken}


def _cells(path: Path, place: str, values: list[Any]) -> list[str]:
    _check_depth(path, place, values)
    return [cell_text(value) for value in values]


def _check_depth(path: Path, place: str, values: Iterable[Any]) -> None:
    if any(type(value) is not str and is_deeper(value, MAX_DEPTH) for value in values):
        raise _too_deep(path, place)


def _too_deep(path: Path, place: str) -> UserError:
    return UserError(f"{path}:{place}: nested over the limit of {MAX_DEPTH} levels; flatten it")
