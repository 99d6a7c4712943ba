"""What a data set shows of its student's plain replies: their functions, schema or tags."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from nestrl.tasks.calls import as_json, reply_text
from nestrl.tasks.scorers import as_calls, as_tags
from nestrl.tuning.data.conversations import MAX_FUNCTIONS
from nestrl.tuning.data.example import RARE_BELOW, Example
from nestrl.tuning.data.labels import tag_marks
from nestrl.tuning.dataset import Dataset
from nestrl.types.records import Chat, Json
from nestrl.types.settings import TuneSettings
from nestrl.types.task import Replies

_RARE_CALLS = 0.1
"""If more of the calls than this are to rare functions, the student needs to read the schemas."""


def replies_of(data: Dataset, limits: TuneSettings) -> Replies:
    train = data.splits["train"]
    chats = [row.chat for row in train if row.chat]
    systems = {tuple(m["content"] for m in c.messages if m["role"] == "system") for c in chats}
    # Training teaches what a constant system prompt says, and would pay for it in every row.
    reads_system = len(systems) > 1 or bool(data.reward)
    schema = data.schema or ({"type": "object"} if data.scorer == "json" else None)
    marks = tag_marks([row.answer for row in train if data.examples.has_tags])
    return Replies(
        reads_chats=bool(chats),
        reads_system=reads_system,
        max_chat_tokens=data.max_chat_tokens or limits.max_chat_tokens,
        functions=_common_functions(chats),
        shows_schemas=_has_rare_calls(train),
        answer_schema=schema and as_json(schema),
        tags=_tags(train, marks) if data.scorer == "tags" and data.examples.has_tags else (),
        tag_marks=marks,
        reward=data.reward,
        max_tokens=limits.reward.max_tokens if data.reward else None,
    )


def with_names(chat: Chat | None, replies: Replies | None) -> Chat | None:
    """The chat with a name in place of each common function, which would fill the workspace."""
    if not (chat and replies):
        return None
    known = set(replies.functions)
    functions = [f["name"] if as_json(f) in known else f for f in _functions(chat)]
    return chat.model_copy(update={"functions": functions})


def _functions(chat: Chat) -> list[Json]:
    return [function for function in chat.functions if isinstance(function, dict)]


def _common_functions(chats: Sequence[Chat]) -> tuple[str, ...]:
    """The commonest schema of each of the commonest names."""
    counts = Counter((f["name"], as_json(f)) for chat in chats for f in _functions(chat))
    common: dict[str, str] = {}
    for (name, text), _ in counts.most_common():
        if len(common) < MAX_FUNCTIONS:
            common.setdefault(name, text)
    return tuple(common.values())


def _has_rare_calls(train: Sequence[Example]) -> bool:
    turns = chain.from_iterable(
        [*map(reply_text, row.chat.messages), row.answer] for row in train if row.chat
    )
    counts = Counter(call["name"] for turn in turns for call in as_calls(turn))
    return sum(n for n in counts.values() if n < RARE_BELOW) > _RARE_CALLS * counts.total()


def _tags(train: Sequence[Example], marks: tuple[str, str, str]) -> tuple[str, ...]:
    """Each tag as it is written, which in a JSON list of texts is in quotes."""
    is_quoted = bool(marks[0]) and any('"' in row.answer for row in train)
    tags = sorted({tag for row in train for tag in as_tags(row.answer)})
    return tuple(map(as_json, tags)) if is_quoted else tuple(tags)
