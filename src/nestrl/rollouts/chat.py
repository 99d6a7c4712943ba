"""Plain replies, under a chat template that a tuned student takes with it to any runtime.

The template holds the instruction and writes calls as `<tool_call>` tags around JSON, which
llama.cpp and vLLM parse. So a client sends only OpenAI's `messages` and `tools`.
"""

import json
from collections.abc import Sequence
from pathlib import Path

from nestrl.rollouts.syntax import closing_token
from nestrl.rollouts.tokenizer import ChatTokenizer
from nestrl.tasks.calls import reply_text
from nestrl.tasks.scorers import CALL_START
from nestrl.types.records import Json, Message, Tokens, ToolCall, Trace, shared_length
from nestrl.types.task import Replies

_TEMPLATE = Path(__file__).parent / "templates" / "chat.jinja"
_CALL_WEIGHT = 3
"""A call has one right form and a remark has many, so remarks would swamp a step with noise."""


def chat_template(tokenizer: ChatTokenizer, instruction: str, replies: Replies) -> str:
    variables = {
        "instruction": tokenizer.inert(instruction),
        "reads_system": replies.reads_system,
        "shows_schemas": replies.shows_schemas,
        "enable_thinking": False,
    }
    lines = (
        f"{{%- set {name} = {json.dumps(value, ensure_ascii=False)} -%}}\n"
        for name, value in variables.items()
    )
    return "".join(lines) + _TEMPLATE.read_text() + tokenizer.template_source


class ChatSyntax:
    """One turn, all of which is the answer. Any calls in it are for the client to run."""

    name = "chat"
    overhead_tokens = 0

    def __init__(self, tokenizer: ChatTokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        self.template = template
        self.stop = tokenizer.control_tokens
        self.end = closing_token(tokenizer, self.stop)

    def opening(self, messages: Sequence[tuple[str, str]]) -> Tokens:
        return self.conversation([{"role": role, "content": text} for role, text in messages], [])

    def conversation(self, messages: Sequence[Json], functions: Sequence[Json]) -> Tokens:
        tools = [{"type": "function", "function": function} for function in functions]
        return self._tokenizer.conversation(messages, tools, self.template)

    def write(self, call: ToolCall) -> Tokens:
        return (*self._tokenizer.text(call.args["value"]), self.end)

    def parse(self, tokens: Tokens) -> list[ToolCall]:
        return [ToolCall("answer", {"value": self._tokenizer.decode(tokens).strip()})]

    def replies(self, sampled: Tokens, messages: Sequence[Message]) -> Tokens:
        return ()

    def trace(self, messages: Sequence[Json], functions: Sequence[Json], answer: str) -> Trace:
        """A conversation in which every assistant turn is to be learnt, but for `weight` 0."""
        trace = Trace([*self.conversation(messages, functions)])
        turns = []
        for at, message in enumerate(messages):
            if at and message["role"] == "assistant" and message.get("weight") != 0:
                start = shared_length([self.conversation(messages[:at], functions), trace.tokens])
                turns.append((start, reply_text(message)))
        turns.append((len(trace.tokens), answer))
        trace.read(self.write(ToolCall("answer", {"value": answer})))
        for start, text in turns:
            own = self._tokenizer.text(text)
            # Some templates rewrite earlier turns, and those cannot be learnt in place.
            if tuple(trace.tokens[start : start + len(own)]) == own:
                end = start + len(own) + (trace.tokens[start + len(own)] in self.stop)
                # A position counts as often as it is listed. The first decides whether to call.
                weight = _CALL_WEIGHT if text.startswith(CALL_START) else 1
                trace.sampled += [start, *sorted([*range(start + 1, end)] * weight)]
        return trace
