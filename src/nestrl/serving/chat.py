"""OpenAI's chat completions: the request as a prompt, and an answer as the reply or its chunks."""

import json
import math
import time
import uuid
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nestrl.rollouts.play import Rollout
from nestrl.serving.predictor import Predictor, Question
from nestrl.serving.wire import ANY_OBJECT, reply_message
from nestrl.tuning.data.chats import chat_cells
from nestrl.tuning.data.conversations import read_chat, read_functions, read_response_format
from nestrl.types.errors import UserError
from nestrl.types.records import Chat, Json
from nestrl.types.strict import MAX_DEPTH, TOO_DEEP, explain, is_deeper

# Bookkeeping, hints, and settings of sampling, under all of which the greedy answer is a fair one.
_PASSED_OVER = frozenset(
    "model user metadata store service_tier safety_identifier prompt_cache_key "
    "prompt_cache_options prompt_cache_retention prediction reasoning_effort "
    "verbosity seed temperature top_p top_k min_p".split()
)
# The values with which a field asks for nothing, beside the empty ones.
_NEUTRAL: dict[str, list[Any]] = {
    "n": [1],
    "repetition_penalty": [1],
    "modalities": [["text"]],
    "function_call": ["auto", "none"],
}
_REASONS = {
    "n": "has one answer",
    "top_logprobs": "gives only its own label's probability",
}


class _Part(BaseModel):
    type: str
    text: str = ""


class _Message(BaseModel):
    role: str
    content: list[_Part] | str | None = None
    tool_calls: list[Json] | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        if other := next((part.type for part in self.content if part.type != "text"), None):
            raise UserError(f"messages: the student cannot read {other!r:.40}; send only text")
        return "\n".join(part.text for part in self.content)


class ChatRequest(BaseModel):
    """A chat request. A field is refused unless it is known to leave the answer alone."""

    model_config = ConfigDict(extra="allow")

    messages: list[_Message] = Field(min_length=1)
    tools: list[Json] | None = None
    tool_choice: Literal["auto", "none", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    response_format: Json | None = None
    stream: bool | None = None
    stream_options: Json | None = None
    logprobs: bool | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    stop: list[str] | str | None = None

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        try:
            request = cls.model_validate_json(body)
        except ValidationError as error:
            raise UserError(explain(error, cls)) from None
        if is_deeper(request.model_dump(), MAX_DEPTH):
            raise UserError(f"the request is {TOO_DEEP}")
        for name, value in (request.model_extra or {}).items():
            if value and name not in _PASSED_OVER and value not in _NEUTRAL.get(name, ()):
                reason = _REASONS.get(name, "answers only as it was scored")
                raise UserError(f"{name:.60}: the student {reason}; leave it out")
        return request

    def require_uncut(self, answer: str, predictor: Predictor) -> None:
        """Refuse limits that would cut the answer, since a part of it was never scored."""
        assert predictor.format.tokenizer
        needed = len(predictor.format.tokenizer.text(answer))
        for name in ("max_tokens", "max_completion_tokens"):
            if (most := getattr(self, name)) is not None and most < needed:
                raise UserError(f"{name}: the answer has {needed} tokens; allow more")
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        if any(stop and stop in answer for stop in stops):
            raise UserError("stop: it would cut the answer short; leave it out")

    def question(self, predictor: Predictor) -> Question:
        """What the student read in training, for a row with these messages."""
        replies, schema = predictor.format.replies, read_response_format(self.response_format)
        if self.tools and not (replies and replies.functions):
            raise UserError("tools: the student was not tuned to call a client's; leave them out")
        if schema and (replies is None or predictor.format.choices or replies.tags):
            raise UserError("response_format: the student has its own form of answer; leave it out")
        # Its own schema is the stricter, and is the one that it was scored with.
        schema = None if replies and replies.answer_schema and schema == ANY_OBJECT else schema
        must_call = self._must_call()
        if self.logprobs and not predictor.format.choices:
            raise UserError("logprobs: only a student with labels has them; leave it out")
        if self.messages[-1].role == "assistant":
            raise UserError("messages: the student cannot go on with a reply; end with the user's")
        asked = [message.text for message in self.messages if message.role == "user"]
        if not "".join(asked).strip():
            raise UserError("messages: no user message has any text; add one")
        if predictor.reads_chats:
            turns = [one.model_dump() | {"content": one.text} for one in self.messages]
            tools = None if self.tool_choice == "none" else self.tools
            chat = read_chat({"messages": turns, "tools": tools})
            asks = {"must_call": must_call, "is_one_call": self.parallel_tool_calls is False}
            return predictor.fitted(chat.model_copy(update=asks | {"answer_schema": schema}))
        prompt = self._prompt(predictor, asked)
        chat = Chat(messages=[{"role": "user", "content": prompt}], answer_schema=schema)
        predictor.format.constraint(chat)
        return chat if schema else prompt

    def _must_call(self) -> list[str]:
        offered = [function["name"] for function in read_functions(self.tools or [])]
        match self.tool_choice:
            case None | "auto" | "none":
                return []
            case "required" if offered:
                return offered
            case {"function": {"name": str(name)}} if name in offered:
                return [name]
        raise UserError("tool_choice: it asks for a function that is not in tools; add it there")

    def _prompt(self, predictor: Predictor, asked: list[str]) -> str:
        if predictor.flattens_chats:
            cells = chat_cells([{"role": m.role, "content": m.text} for m in self.messages])
            # One message alone may spell out several inputs, as a text for `predict` does.
            if {k: v for k, v in cells.items() if k in predictor.inputs} != {"prompt": asked[-1]}:
                return predictor.prompt(dict.fromkeys(predictor.inputs, "") | cells)
        if not (prompt := predictor.prompt_from_text(asked[-1])):
            raise UserError("messages: the last user message gives no input; add one")
        return prompt


def completion(request: ChatRequest, rollout: Rollout, predictor: Predictor) -> Json:
    text, confidence = rollout.transcript.answer, rollout.confidence
    total, own = len(rollout.trace.tokens), len(rollout.trace.sampled)
    logprobs = None
    if request.logprobs and text is not None and confidence:
        # The whole label is one choice, so it is given as one token.
        token = {"token": text, "logprob": math.log(confidence), "bytes": list(text.encode())}
        logprobs = {"content": [token | {"top_logprobs": []}], "refusal": None}
    message = reply_message(text or "", bool(request.tools) and request.tool_choice != "none")
    is_cut = (
        predictor.format.replies and rollout.trace.tokens[-1] not in predictor.format.syntax.stop
    )
    reason = "length" if text is None or is_cut else "stop"
    choice = {
        "index": 0,
        "message": message | {"refusal": None},
        "logprobs": logprobs,
        "finish_reason": "tool_calls" if "tool_calls" in message else reason,
        "confidence": confidence,
    }
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": predictor.name,
        "choices": [choice],
        "usage": {"prompt_tokens": total - own, "completion_tokens": own, "total_tokens": total},
    }


def events(request: ChatRequest, whole: Json) -> list[str]:
    """A finished completion as server-sent events."""
    (choice,) = whole["choices"]
    said, calls = {"content": choice["message"]["content"]}, choice["message"].get("tool_calls", ())
    going = {"index": 0, "logprobs": None, "finish_reason": None}
    choices = [
        going | {"delta": {"role": "assistant", "content": ""}},
        going | {"delta": said, "logprobs": choice["logprobs"]},
        *(going | {"delta": {"tool_calls": [{"index": at, **c}]}} for at, c in enumerate(calls)),
        going | {"delta": {}} | {key: choice[key] for key in ("finish_reason", "confidence")},
    ]
    head = whole | {"object": "chat.completion.chunk"}
    chunks = [head | {"choices": [one], "usage": None} for one in choices]
    if request.stream_options and request.stream_options.get("include_usage"):
        chunks.append(head | {"choices": []})
    return [f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]")]
