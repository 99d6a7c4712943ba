"""The records that pass between the loops' parts, and those parts' interfaces."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

Json = dict[str, Any]
Tokens = Sequence[int]
RolloutId = int
ChatStudent = Callable[[Json], Awaitable[Json]]
"""A student behind OpenAI's chat API: from a request to the reply's message."""


def shared_length(texts: Sequence[Tokens]) -> int:
    """How many tokens all the texts start with."""
    return sum(takewhile(bool, (len(set(column)) == 1 for column in zip(*texts, strict=False))))


class Chat(BaseModel):
    """A conversation that waits for the assistant's turn."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    messages: list[Json]
    """In OpenAI's form, with each `content` as text and each call's `arguments` as an object."""
    functions: list[Json | str] = []
    """The functions on offer. A name stands for that one of `Replies.functions`."""
    must_call: list[str] = []
    """The functions of which the reply has to call one, if any."""
    is_one_call: bool = False
    answer_schema: Json | None = None
    """The JSON schema that the reply has to keep to."""


class Problem(BaseModel):
    """One question for the student. Extra keys are kept for the rubric."""

    model_config = ConfigDict(extra="allow", frozen=True, coerce_numbers_to_str=True)

    prompt: str = Field(min_length=1)
    answer: str = Field(min_length=1)
    world: Any = None
    """The facts that tools read. The student never sees them directly."""
    solution: list[list[str]] = []
    """Calls that solve it, each as `[tool, argument, ...]`. Optional in a workspace."""
    conversation: Chat | None = Field(None, exclude_if=lambda chat: chat is None)
    """What a student with plain replies reads in place of `prompt`, which then only names it."""


def identity(problem: Problem) -> tuple[str, str]:
    """A problem's words and answer. With another answer, the same words have another world."""
    return "".join(problem.prompt.lower().split()), problem.answer.strip().lower()


@dataclass(frozen=True)
class ToolSpec:
    name: str
    description: str
    params: tuple[str, ...] = ()
    """The names of its parameters. Each is required, and arrives as text."""
    properties: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The JSON schema of each parameter that has a type or a description."""

    @property
    def signature(self) -> str:
        return f"{self.name}({', '.join(self.params)})"

    @property
    def in_workspace(self) -> str:
        """The signature of the tool's function in a workspace's `tools.py`."""
        return f"{self.name}({', '.join(['world', *self.params])})"

    def schema(self) -> dict[str, Any]:
        """The tool in OpenAI's function format, which chat templates take too."""
        parameters = {
            "type": "object",
            "properties": {p: self.properties.get(p, {"type": "string"}) for p in self.params},
            "required": list(self.params),
        }
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


@dataclass(frozen=True)
class ToolCall:
    name: str
    args: Mapping[str, str] = field(default_factory=dict)
    id: str = ""
    error: str | None = None
    """Why the call cannot run. The caller gets this in place of a result."""


@dataclass(frozen=True)
class Exchange:
    call: ToolCall
    result: str


@dataclass(frozen=True)
class Transcript:
    """What a student did on one problem."""

    exchanges: tuple[Exchange, ...]
    answer: str | None

    def to_json(self) -> dict[str, Any]:
        """The `rollout` that a workspace's rubric receives."""
        calls = [
            {"name": step.call.name, "args": dict(step.call.args), "result": step.result}
            for step in self.exchanges
        ]
        return {"calls": calls, "answer": self.answer}


@dataclass(frozen=True)
class Sampling:
    temperature: float
    """The softmax temperature. Zero is greedy."""
    max_tokens: int
    stop: frozenset[int]
    choices: tuple[tuple[int, ...], ...] = ()
    """The only completions allowed, if there are any; none may start another. The likeliest wins,
    its log-probabilities are among the choices alone, and the fields above do not apply."""
    whole_choices: bool = True
    """Whether the likeliest whole choice wins, and not the likeliest token at each fork."""
    min_p: float = 0.0
    """The engine draws no token whose chance is under this share of the likeliest token's."""


@dataclass(frozen=True)
class Completion:
    tokens: list[int]
    """The sampled tokens, with the stop token if one was reached."""
    logprobs: list[float]
    """Each token's log-probability at the sampling temperature, or at 1 when greedy."""


@dataclass
class Trace:
    """A conversation as tokens. It only grows: history is never rendered again."""

    tokens: list[int] = field(default_factory=list)
    sampled: list[int] = field(default_factory=list)
    """Positions in `tokens` that the model wrote."""
    logprobs: list[float] = field(default_factory=list)

    def read(self, tokens: Tokens) -> None:
        self.tokens.extend(tokens)

    def write(self, tokens: Tokens, logprobs: Sequence[float] = ()) -> None:
        self.sampled.extend(range(len(self.tokens), len(self.tokens) + len(tokens)))
        self.tokens.extend(tokens)
        self.logprobs.extend(logprobs)


@dataclass(frozen=True)
class Message:
    """Something said to the agent."""

    role: Literal["system", "user", "tool"]
    content: str
    call_id: str = ""


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int = 0
    completion_tokens: int = 0
    usd: float | None = 0.0
    """The cost. It is None when the price is unknown, which is not the same as free."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.completion_tokens + other.completion_tokens,
            None if self.usd is None or other.usd is None else self.usd + other.usd,
        )


@dataclass(frozen=True)
class Turn:
    """One reply of the agent."""

    calls: tuple[ToolCall, ...] = ()
    text: str = ""
    usage: Usage = Usage()
    tokens: Tokens = ()
    logprobs: Sequence[float] = ()
    last: bool = False
    """Whether the agent cannot go on, as when its context is full."""
    fault: str | None = None
    """What the server did that hampers the agent, such as cutting its prompt."""


class Environment(Protocol):
    """Tools and a reward, with state per rollout: a family's in the eval, else a workspace's."""

    def open(self, problems: Sequence[Problem]) -> list[RolloutId]: ...

    def call(self, calls: Sequence[tuple[RolloutId, ToolCall]]) -> list[str]: ...

    def score(self, done: Mapping[RolloutId, Transcript]) -> list[float | None]:
        """Score the rollouts, in order, and close them."""


class Sampler(Protocol):
    def sample(self, prefixes: Sequence[Tokens], how: Sampling) -> list[Completion]: ...


class Policy(Protocol):
    """One agent in one episode."""

    async def act(self, new: Sequence[Message]) -> Turn:
        """Reply, given the messages since the last turn."""


class Progress(Protocol):
    """The display on which a person watches a run."""

    def update(self, label: str, done: int, total: int) -> None: ...

    def say(self, text: str) -> None: ...
