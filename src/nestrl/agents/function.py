"""An agent that is a Python function, from OpenAI's `messages` and `tools` to the next message."""

import asyncio
import copy
import json
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

from pydantic import BaseModel

from nestrl.agents.api_history import History
from nestrl.agents.api_replies import Reply
from nestrl.agents.scripted import PolicyAgent
from nestrl.store.user_method import UserMethod
from nestrl.store.user_module import find_function
from nestrl.types.records import Message, ToolSpec, Turn
from nestrl.types.settings import Settings
from nestrl.types.strict import encodable

_CURE = 'return {"role": "assistant", "content": TEXT, "tool_calls": [...]}, with either or both'


def function_agent(reference: str, settings: Settings) -> PolicyAgent:
    found = find_function("--agent", reference).beside_its_modules()
    method = UserMethod(found, "messages, tools", settings.method_seconds)
    # A plain function has one conversation's turn at a time, so that its time is its own.
    turn = nullcontext() if method.is_async else asyncio.Lock()
    name = f"{found.file.name}:{found.name}#{found.version[:8]}"
    return PolicyAgent(name, lambda task, tools: _Conversation(method, tools, turn), "blank")


class _Conversation:
    def __init__(
        self, method: UserMethod, tools: Sequence[ToolSpec], turn: nullcontext[None] | asyncio.Lock
    ) -> None:
        self._method = method
        self._tools = [tool.schema() for tool in tools]
        self._turn = turn
        self._history = History()

    async def act(self, new: Sequence[Message]) -> Turn:
        self._history.add_messages(new)
        async with self._turn:
            said = await self._method.awaited(*copy.deepcopy((self._history.messages, self._tools)))
        message = said.model_dump() if isinstance(said, BaseModel) else said
        if not _is_message(message):
            self._method.refuse(said, _CURE)
        reply = Reply(message)
        return Turn(tuple(self._history.add_reply(reply)), encodable(reply.text))


def _is_message(message: Any) -> bool:
    """Whether it has a message's shape. What a call asks for is the agent's own choice."""
    if not isinstance(message, dict) or not message.keys() & {"content", "tool_calls"}:
        return False
    calls, content = message.get("tool_calls") or [], message.get("content")
    parts = content if isinstance(content, list) else [{"text": content or ""}]
    return (
        message.get("role", "assistant") == "assistant"
        # Calls in another form would pass for an agent that made none.
        and not any(message[key] for key in message.keys() - {"tool_calls"} if "call" in str(key))
        and all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts)
        and isinstance(calls, list)
        and all(map(_is_call, calls))
    )


def _is_call(call: Any) -> bool:
    match call:
        case {"function": {"name": str()} as function}:
            with suppress(TypeError, ValueError, RecursionError):
                json.dumps(call)
                return isinstance(function.get("arguments"), str | dict | None)
    return False
