"""The one reader of users' text, TOML and JSON."""

import codecs
import json
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from nestrl.types.errors import UserError
from nestrl.types.strict import MAX_DEPTH, TOO_DEEP, storable

MAX_DOCUMENT_BYTES = 1_000_000
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19]")
_KEY_PART = r"""(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')"""
_DEEP_KEY = re.compile(rf"\.(?:[ \t]*+{_KEY_PART}[ \t]*+\.){{{MAX_DEPTH}}}")
_STRAY_BYTES = {0xDC00 + n: bytes([n]).decode("cp1252", "replace") for n in range(128, 256)}


def read_user_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            # A pipe has no size, so the read is capped as well.
            too_large = os.fstat(file.fileno()).st_size > limit
            data = b"" if too_large else file.read(limit + 1)
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}; check the path") from None
    if too_large or len(data) > limit:
        raise UserError(f"{path}: over the limit of {limit:,} bytes; make it smaller")
    return data


def read_user_text(path: Path) -> str:
    """Text as editors really save it, with plain line ends."""
    return decode_text(read_user_bytes(path, MAX_DOCUMENT_BYTES), path)[0]


def decode_text(data: bytes, path: Path) -> tuple[str, str | None]:
    """The text, and the name of its encoding if that had to be guessed."""
    guess = None
    try:
        text = data.decode(_unicode_encoding(data))
    except UnicodeDecodeError:
        text, guess = _guess_text(data.removeprefix(codecs.BOM_UTF8))
    start = text[:10_000]
    if len(_CONTROL.findall(start)) > len(start) / 20 or (guess and not text):
        raise UserError(f"{path}: not a text file, or in a rare encoding; save it as UTF-8")
    # Files joined with `cat` have byte-order marks inside, and some exports pad with NULs.
    text = text.replace("\ufeff", "").replace("\0", "").removesuffix("\x1a")
    return text.replace("\r\n", "\n").replace("\r", "\n"), guess


def _unicode_encoding(data: bytes) -> str:
    for encoding in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be"):
        if data.startswith("\ufeff".encode(encoding)):
            return encoding
    # With no mark, UTF-16 shows in the zero half of each ASCII character.
    start = data[:10_000]
    even, odd = start[::2].count(0), start[1::2].count(0)
    if max(even, odd) > max(len(start) / 50, 4 * min(even, odd), 2):
        return "utf-16-le" if odd > even else "utf-16-be"
    return "utf-8"


def _guess_text(data: bytes) -> tuple[str, str]:
    start = data[:100_000]
    readable = start.decode("utf-8", "ignore")
    whole = len(readable) - len(readable.encode("ascii", "ignore"))
    if whole > len(start) - len(readable.encode()):
        text = data.decode("utf-8", "surrogateescape")
        return text.translate(_STRAY_BYTES), "UTF-8 mixed with Windows-1252"
    # A detector takes Western text with a few accents for Polish or Baltic, so ask it
    # only about text with whole words outside ASCII.
    if len(b"".join(re.findall(rb"[\x80-\xff]{3,}", start))) > len(start) / 25:
        from charset_normalizer import from_bytes

        best = from_bytes(start.rpartition(b"\n")[0] or start, threshold=0.5).best()
        return (data.decode(best.encoding, "replace"), best.encoding) if best else ("", "unknown")
    return data.decode("cp1252", "replace"), "Windows-1252"


def unfenced(text: str) -> str:
    """Without the ``` lines around text copied from a chat. Line numbers stay the same."""
    inside = text.strip()
    if inside.startswith("```") and inside.endswith("\n```"):
        return re.sub("```.*", "", text.rstrip()[:-3], count=1)
    return text


def strict_json(text: str) -> str:
    """Without `//` comments and commas after a last item. Line numbers stay the same."""
    return re.sub(r'("(?:\\.|[^"\\])*+"?)|//.*|,(?=\s*[\]}])', r"\1", text)


def parse_toml(text: str) -> dict[str, Any]:
    """Every refusal is a `ValueError`."""
    # tomllib's time and memory grow with the square of a dotted key's length.
    if _DEEP_KEY.search(text):
        raise ValueError(TOO_DEEP)
    try:
        return dict(storable(tomllib.loads(text)))
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def read_document(path: Path) -> dict[str, Any]:
    """A user's JSON or TOML file."""
    text = unfenced(read_user_text(path)).replace("\xa0", " ")
    kind = "JSON" if path.suffix.lower() == ".json" or text.lstrip().startswith("{") else "TOML"
    if kind == "JSON" and not text.strip():
        raise UserError(f"{path}: the file is empty; write one JSON object with named fields")
    try:
        if kind == "JSON":
            document = storable(json.loads(strict_json(text), object_pairs_hook=unique_fields))
        else:
            document = parse_toml(text)
    except ValueError as error:
        curly = "; replace curly quotes with straight ones" if "\u201c" in text else ""
        raise UserError(f"{path}: not valid {kind}: {error}{curly}") from None
    except RecursionError:
        raise UserError(f"{path}: {TOO_DEEP}") from None
    if not isinstance(document, dict):
        raise UserError(f"{path}: expected one {kind} object with named fields")
    return document


def unique_fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"{key!r} is given twice; keep one")
        table[key] = value
    return table


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, table by table."""
    result = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        result[key] = merged(base[key], value) if both_tables else value
    return result
