"""Chat records as rows, in the forms of OpenAI, Anthropic, Gemini and ShareGPT."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from nestrl.tuning.data.names import counted, folded
from nestrl.tuning.data.table import cell_text

Turn = Mapping[str, Any]
_WHOLE_FIELDS = ("messages", "conversation", "conversations", "chat", "contents")
REPLY_FIELDS = ("output", "completion")
_CHAT_FIELDS = (*_WHOLE_FIELDS, "input", "prompt", *REPLY_FIELDS)
_SYSTEM_FIELDS = ("system", "systemInstruction", "system_instruction")
_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant", "developer": "system"}
_CALLS = ("function_call", "functionCall", "tool_call", "tool_use")
# Each trainer has its own mark for a turn that is not to be learnt.
_WEIGHTS = ("weight", "train", "training", "loss")
_OTHER_PARTS = "did not use {} of messages, such as images, thoughts or tool results"
_OWN_ANSWER = "did not use the last turn of {} with an answer field"


def is_chat(name: str, value: object) -> bool:
    """Whether a record's field is a list of messages."""
    return (
        isinstance(value, list)
        and folded(name) in _CHAT_FIELDS
        and all(isinstance(turn, dict) for turn in value)
        and any(isinstance(t.get("role", t.get("from")), str) or "parts" in t for t in value)
    )


def chat_cells(messages: Sequence[Turn]) -> dict[str, str]:
    """The input cells for the turns before an answer: `prompt`, and `system` if they have one."""
    turns = [(role_of(turn), text_of(turn)) for turn in messages]
    cells = {"system": turns.pop(0)[1]} if turns and turns[0][0] == "system" else {}
    spoken = "\n".join(f"{role}: {said}" for role, said in turns)
    return cells | {"prompt": turns[0][1] if len(turns) == 1 else spoken}


def turns_of(record: Mapping[str, Any]) -> list[Turn]:
    """The turns of its first chat field, by the order of their kinds, and then of its reply's."""
    chats = {folded(name): value for name, value in record.items() if is_chat(name, value)}
    first, *more = [name for name in _CHAT_FIELDS if name in chats] or [""]
    kept = [first, *(name for name in more if name in REPLY_FIELDS)]
    return [turn for name in kept for turn in chats.get(name, ())]


def is_stored_as_text(name: str, cell: str) -> bool:
    """Whether a table's cell is a chat that was saved as JSON text."""
    with suppress(ValueError, RecursionError):
        return is_chat(name, json.loads(cell))
    return False


def system_of(record: Mapping[str, Any]) -> str:
    """A system prompt that stands beside the turns, as in Anthropic's and Gemini's forms."""
    said = next((record[name] for name in _SYSTEM_FIELDS if name in record), None)
    return text_of(said if isinstance(said, dict) else {"content": said})


def is_unwanted(turn: Turn) -> bool:
    return any(turn.get(mark) in (0, "0") for mark in _WEIGHTS)


def chat_row(record: dict[str, Any]) -> dict[str, Any]:
    """The record with any chat as text: `system`, `prompt` and, from its last turn, `answer`."""
    if not (turns := turns_of(record)):
        return record
    fields = {k: v for k, v in record.items() if not is_chat(k, v) and k not in _SYSTEM_FIELDS}
    if record.keys() & _SYSTEM_FIELDS:
        fields["system"] = system_of(record)
    if _is_answer(turns[-1]):
        # Words beside a call are not the answer.
        last = turns.pop()
        fields = {"answer": "" if is_unwanted(last) or _calls(last) else text_of(last)} | fields
    cells = chat_cells(turns)
    return fields | cells | {"prompt": cells["prompt"] or fields.get("prompt", "")}


def unread_notes(records: Sequence[Any], reads_calls: bool) -> list[str]:
    """Notes on the parts of chats that are not read even where the chats stay whole."""
    turns = [turn for record in records for turn in turns_of(record or {})]
    return _notes(
        ("did not use {}", "tool call", 0 if reads_calls else sum(map(_calls, turns))),
        (_OTHER_PARTS, "part", sum(map(_other_parts, turns))),
    )


def flattening_notes(records: Sequence[Any]) -> list[str]:
    """Notes on what is lost where `chat_row` makes chats into text."""
    chats = [(record, turns) for record in records if (turns := turns_of(record or {}))]
    lasts = [(record, turns[-1]) for record, turns in chats if _is_answer(turns[-1])]
    earlier = sum(role_of(t) == "assistant" and not _calls(t) for _, ts in chats for t in ts[:-1])
    unwanted = sum(is_unwanted(last) for _, last in lasts)
    calling = sum(bool(_calls(last)) and not is_unwanted(last) for _, last in lasts)
    return unread_notes(records, reads_calls=False) + _notes(
        ("took no answer from {} whose last turn has weight 0", "chat", unwanted),
        ("took no answer from {} whose last turn calls a tool", "chat", calling),
        (_OWN_ANSWER, "chat", sum("answer" in record for record, _ in lasts)),
        ("read {} as input, and not as an answer to learn", "earlier assistant turn", earlier),
    )


def _notes(*counts: tuple[str, str, int]) -> list[str]:
    return [note.format(counted(count, noun)) for note, noun, count in counts if count]


def _is_answer(turn: Turn) -> bool:
    return role_of(turn) == "assistant" or bool(_calls(turn))


def role_of(turn: Turn) -> str:
    written = turn.get("role") or turn.get("from") or turn.get("type") or "user"
    role = folded(str(written)).rstrip(".")
    return _ROLES.get(role, role)


def _parts(turn: Turn) -> list[Turn]:
    said = next((turn[k] for k in ("content", "value", "parts") if turn.get(k) is not None), None)
    is_data = isinstance(said, list) and role_of(turn) == "tool" and not all(map(_is_part, said))
    if is_data or not isinstance(said, list):
        return [{"text": cell_text(said)}]
    return [part if isinstance(part, dict) else {"text": part} for part in said]


def _is_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") in ("text", "image_url")


def text_of(turn: Turn) -> str:
    return "\n".join(cell_text(p.get("text")) for p in _parts(turn) if not p.get("thought"))


def _is_call(part: Turn) -> bool:
    return role_of(part) in _CALLS or any(map(part.get, _CALLS))


def _calls(turn: Turn) -> int:
    listed = turn.get("tool_calls")
    count = len(listed) if isinstance(listed, list) else bool(listed)
    return count + sum(map(_is_call, [turn, *_parts(turn)]))


def _other_parts(turn: Turn) -> int:
    unread = [part for part in _parts(turn) if part.get("text") is None or part.get("thought")]
    thoughts = any(map(turn.get, ("reasoning", "reasoning_content", "thinking")))
    return thoughts + sum(not _is_call(part) for part in unread)
