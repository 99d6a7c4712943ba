"""Chats and replies as they travel in OpenAI's API, where calls have ids and arguments are text."""

import itertools
import json
import uuid

from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.tasks.calls import as_json
from nestrl.tasks.scorers import CALL_START, as_calls
from nestrl.types.records import Json, Problem

ANY_OBJECT = {"type": "object"}


def reply_message(text: str, may_call: bool) -> Json:
    """A student's reply as the assistant's message."""
    if not (calls := as_calls(text) if may_call else []):
        return {"role": "assistant", "content": text}
    made = [_call(call, f"call_{uuid.uuid4().hex[:24]}") for call in calls]
    remark = text.partition(CALL_START)[0].strip()
    return {"role": "assistant", "content": remark or None, "tool_calls": made}


def request_of(problem: Problem, form: PromptFormat) -> Json:
    """The request that a client would send for a problem."""
    chat, replies, ids = problem.conversation, form.replies, itertools.count(1)
    assert replies
    messages, waiting = [], list[str]()
    turns: list[Json] = chat.messages if chat else [{"role": "user", "content": problem.prompt}]
    for own in turns:
        messages.append(message := {"role": own["role"], "content": own["content"]})
        if calls := [_call(c["function"], f"call_{next(ids)}") for c in own.get("tool_calls", ())]:
            message["tool_calls"], waiting = calls, [call["id"] for call in calls]
        if own["role"] == "tool":
            message["tool_call_id"] = waiting.pop(0) if waiting else "call_0"
    request: Json = {"messages": messages, "max_tokens": form.max_turn_tokens}
    if functions := replies.offered(chat):
        # llama.cpp refuses a function with no schema, and would make only one call unless asked.
        tools = [{"type": "function", "function": {"parameters": {}} | one} for one in functions]
        request |= {"tools": tools, "parallel_tool_calls": True}
    schema = (chat and chat.answer_schema) or json.loads(replies.answer_schema or "null")
    if schema and schema != ANY_OBJECT:
        named = {"name": "answer", "schema": schema}
        request["response_format"] = {"type": "json_schema", "json_schema": named}
    return request


def _call(call: Json, id_: str) -> Json:
    function = {"name": call["name"], "arguments": as_json(call["arguments"])}
    return {"id": id_, "type": "function", "function": function}
