"""What a reply may be, as a grammar in llguidance's dialect of Lark."""

import json
from collections.abc import Sequence

from nestrl.rollouts.tokenizer import ChatTokenizer
from nestrl.tasks.calls import as_json, required_first
from nestrl.tasks.scorers import CALL_END, CALL_START
from nestrl.types.records import Chat, Json
from nestrl.types.task import Replies

# The spacing of `json.dumps`, in which answers are trained.
_SPACING = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_TEXT = r"TEXT: /(.|\n)*/"


def reply_grammar(replies: Replies, chat: Chat | None, tokenizer: ChatTokenizer) -> str | None:
    """The grammar of the reply to a chat, or to a plain prompt. Free text has none."""
    schema = (chat and chat.answer_schema) or json.loads(replies.answer_schema or "null")
    if functions := replies.offered(chat):
        return _calls_grammar(functions, schema, chat or Chat(messages=[]), tokenizer)
    if schema:
        return f"start: {_json_rule(schema, is_lenient=False)}"
    if replies.tags:
        start, gap, end = map(as_json, replies.tag_marks)
        some = f"TAG ({gap} TAG)*"
        whole = f"{start} ({some})? {end}" if replies.tag_marks[0] else some
        return f"start: TAGS\nTAGS: {whole}\nTAG: {' | '.join(map(as_json, replies.tags))}"
    return None


def _calls_grammar(
    functions: Sequence[Json], answer: Json | None, chat: Chat, tokenizer: ChatTokenizer
) -> str:
    """Calls, or else a reply that keeps to the `answer` schema if there is one."""
    rules, allowed = [], [f for f in functions if f["name"] in (chat.must_call or [f["name"]])]
    for at, function in enumerate(allowed):
        head = as_json(f'{{"name": {as_json(function["name"])}, "arguments": ')
        # As in llama.cpp, a function takes no argument that it does not list.
        schema = function.get("parameters") or {"additionalProperties": True}
        schema = {"type": "object", "additionalProperties": "properties" not in schema} | schema
        rules.append(f'f{at}: {head} {_json_rule(schema, is_lenient=True)} "}}"')
    start, end = (_tag(text, tokenizer) for text in (CALL_START, CALL_END))
    more = "" if chat.is_one_call else f' ("\\n" {start} call)*'
    # Text ends where the tag begins, and only a tag of several tokens could be taken for text.
    remark = f"remark: TEXT {start}" if start.startswith("<[") else f"remark[lazy]: TEXT {start}"
    first = f"{_json_rule(answer, is_lenient=False)} | {start}" if answer else "TEXT | remark"
    first = start if chat.must_call else first
    choice = " | ".join(f"f{at}" for at in range(len(allowed)))
    return "\n".join(
        [f"start: {first} call{more}", f"call: ({choice}) {end}", remark, _TEXT, *rules]
    )


def _json_rule(schema: Json, is_lenient: bool) -> str:
    """A lenient rule passes over keywords that no grammar can keep, such as `uniqueItems`."""
    options = {"x-guidance": _SPACING | {"lenient": is_lenient}}
    return f"%json {json.dumps(required_first(schema) | options)}"


def _tag(text: str, tokenizer: ChatTokenizer) -> str:
    first, *more = tokenizer.markup(text)
    return as_json(text) if more else f"<[{first}]>"
