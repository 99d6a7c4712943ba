"""The user's rows, fitted to the student. What it cannot do or hold is refused before any job."""

from contextlib import closing
from dataclasses import replace
from itertools import chain

from nestrl.rollouts.prompt_format import PromptFormat, answer_call
from nestrl.tasks.calls import reply_text
from nestrl.tasks.rows import RowsFamily
from nestrl.tasks.scorers import CALL_START
from nestrl.tasks.user.tools import UserTools
from nestrl.tuning.assignment import chat_tokens, format_of, prompt_tokens
from nestrl.tuning.data.cutting import TokenLimit, fitted_chat, is_over
from nestrl.tuning.data.example import Example, note_on
from nestrl.tuning.dataset import Dataset, read_dataset
from nestrl.tuning.request import Request
from nestrl.types.errors import UserError
from nestrl.types.records import Chat
from nestrl.types.settings import Settings

_CHECKED_ROWS = 1000
_MEASURED_CHATS = 10_000
"""No workspace holds more."""


def prepare(request: Request, settings: Settings) -> Dataset:
    data, student = read_dataset(request, settings), settings.students.small
    if request.tools:
        with closing(UserTools(request.tools.resolve(), settings.tune.calls)) as tools:
            data = replace(data, tools=tools.describe())
    tokens = TokenLimit.of(prompt_tokens(data, settings), student)
    if not data.examples.are_chats and _too_long(data, tokens):
        # From the start, since a cut can make duplicates, which must stay in one split.
        data = replace(read_dataset(request, settings, tokens), tools=data.tools)
        if place := _too_long(data, tokens):
            raise UserError(
                f"{place}: too many inputs for {tokens.most:,} tokens of {student} and "
                f"{RowsFamily.max_prompt_characters:,} characters; name fewer with --input"
            )
    data, form = replace(data, max_tokens=tokens.most), format_of(data, settings)
    if data.examples.are_chats:
        data = _with_chats_fitted(data, form, settings)
    return data if data.reward else replace(data, notes=(*data.notes, *_off_schema(data, form)))


def _too_long(data: Dataset, tokens: TokenLimit) -> str | None:
    """The place of the first row that the student cannot hold."""
    for row in chain(*data.splits.values()):
        if len(row.prompt) > RowsFamily.max_prompt_characters or is_over(row.prompt, *tokens):
            return row.place
    return None


def _with_chats_fitted(data: Dataset, form: PromptFormat, settings: Settings) -> Dataset:
    student, most, cut = settings.students.small, chat_tokens(form, settings), []
    if (
        data.examples.has_calls
        and form.tokenizer
        and form.tokenizer.inert(CALL_START) != CALL_START
    ):
        raise UserError(f"{student} has {CALL_START} as a control token; use another --student")

    def length(chat: Chat) -> int:
        return len(form.opening("", chat))

    for row in chain(*(rows[:_MEASURED_CHATS] for rows in data.splits.values())):
        assert row.chat
        if (fitting := fitted_chat(row.chat, most, length)) is not row.chat:
            row.chat = fitting
            cut.append(row.place)
            if length(fitting) > most:
                raise UserError(
                    f"{row.place}: its functions and calls need over {most:,} tokens; offer fewer, "
                    "raise tune.max_chat_tokens, or use a --student with a longer context"
                )
    said = f"cut the oldest turns of {{}} with over {most:,} tokens (tune.max_chat_tokens)"
    notes = (*data.notes, note_on(said, cut)) if cut else data.notes
    data.examples.counts["cut"] += len(cut)
    return replace(data, notes=notes, max_chat_tokens=most)


def _off_schema(data: Dataset, form: PromptFormat) -> list[str]:
    """A note on answers that their grammar forbids. A schema that makes none is an error."""
    odd = []
    for row in chain(
        data.splits["train"][:_CHECKED_ROWS], data.splits["hidden"], data.splits["sealed"]
    ):
        turns = row.chat.messages if row.chat else ()
        calls = [reply_text(one) for one in turns if "tool_calls" in one and one.get("weight") != 0]
        if not all(_is_allowed(text, row, form) for text in (row.answer, *calls)):
            odd.append(row.place)
    what = "a tag that no training row has" if data.scorer == "tags" else "no place in its schema"
    return (
        [note_on(f"found {{}} whose answer has {what}, so the student cannot give it", odd)]
        if odd
        else []
    )


def _is_allowed(answer: str, row: Example, form: PromptFormat) -> bool:
    try:
        constraint = form.constraint(row.chat)
    except UserError as error:
        raise UserError(f"{row.place if row.chat else '--schema'}: {error}") from None
    tokens = form.syntax.write(answer_call(answer)) if constraint else ()
    return constraint is None or constraint.take(tokens) == len(tokens)
