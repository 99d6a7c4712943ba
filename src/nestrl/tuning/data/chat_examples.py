"""The examples of a file of chats. Every assistant turn is learnt, and the last is scored."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nestrl.tasks.calls import reply_text
from nestrl.tasks.scorers import as_calls
from nestrl.tuning.data.conversations import (
    functions_called,
    read_chat,
    split_answer,
    transcript,
    turn_keys,
)
from nestrl.tuning.data.cutting import shortened
from nestrl.tuning.data.example import Example, Examples, Findings
from nestrl.tuning.data.table import Table
from nestrl.types.errors import UserError
from nestrl.types.records import Chat


def chat_examples(table: Table, characters: int, found: Findings) -> list[Example]:
    """An example for each chat that has a question and an answer. Its prompt is for people."""
    records = [table.records[position - 1] for position in table.positions]
    lists_tools = any(record.get("tools") or record.get("functions") for record in records)
    unlisted = [] if lists_tools else functions_called(records)
    rows = []
    for place, record in zip(table.places, records, strict=True):
        with located(table, place):
            chat, answer = split_answer(read_chat(record, unlisted))
            _require_offered(chat, answer)
        if not has_question(chat):
            found["no_input"].append(place)
        elif not answer:
            found["no_label"].append(place)
        else:
            rows.append(chat_example(chat, answer, place, characters))
    return rows


def chat_example(chat: Chat, answer: str, place: str, characters: int) -> Example:
    spoken = [message for message in chat.messages if message["role"] != "system"]
    *earlier, key = turn_keys(chat)
    prompt = shortened(transcript(spoken), characters)
    return Example(prompt, answer, place, key, chat, tuple(earlier))


def require_chats_like(table: Table, like: Examples | None) -> None:
    if like and like.are_chats and not table.has_chats:
        cure = "give it `messages`, as the training file has"
        raise UserError(f"{table.path}: it has no chats; {cure}")


def has_question(chat: Chat) -> bool:
    return any(message["role"] == "user" and message["content"] for message in chat.messages)


@contextmanager
def located(table: Table, place: str) -> Iterator[None]:
    """Start any error with the file and line."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{table.path.parent / place}: {error}") from None


def keep_together(rows: Sequence[Example]) -> None:
    """Give a chat the key of the shortest row that it goes on from, whose answer it holds."""
    keys = {row.key for row in rows}
    for row in rows:
        if first := next((key for key in row.earlier if key in keys), None):
            row.key, row.earlier = first, (*row.earlier, row.key)


def _require_offered(chat: Chat, answer: str) -> None:
    """Refuse a call that no student could make, since it may call only what is on offer."""
    offered = {function["name"] for function in chat.functions if isinstance(function, dict)}
    learnt = (reply_text(m) for m in chat.messages if m.get("weight") != 0 and "tool_calls" in m)
    for call in as_calls("".join([*learnt, answer])):
        if call["name"] not in offered:
            raise UserError(f"tools: the chat calls {call['name']!r:.60}; add that function")
