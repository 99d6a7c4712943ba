"""An agent's conversation as the tokens of a model, whether it is sampled here or on Tinker."""

from collections.abc import Awaitable, Callable, Sequence

from nestrl.agent_env.tools import TOOLS
from nestrl.agents.file_syntax import FileSyntax
from nestrl.rollouts.syntax import Syntax, syntax_for
from nestrl.rollouts.tokenizer import load_tokenizer
from nestrl.types.records import (
    Completion,
    Message,
    Tokens,
    ToolCall,
    ToolSpec,
    Trace,
    Turn,
    Usage,
    shared_length,
)
from nestrl.types.settings import AgentSettings, Role
from nestrl.types.task import Task

Complete = Callable[[Trace], Awaitable[tuple[Completion, Usage]]]
"""A function that samples the next turn, and charges for it."""


class Dialogue:
    """A conversation's tokens, which grow with each message and turn."""

    def __init__(
        self, model: str, tools: Sequence[ToolSpec] = TOOLS, role: Role = "mender"
    ) -> None:
        self.syntax = agent_syntax(model, tools, role)
        self.trace = Trace()
        self._last_turn: Tokens = ()

    def hear(self, new: Sequence[Message]) -> None:
        if self.trace.tokens:
            self.trace.read(self.syntax.replies(self._last_turn, new))
        else:
            self.trace.read(self.syntax.opening([(m.role, m.content) for m in new]))

    def speak(self, tokens: Tokens, logprobs: Sequence[float] = ()) -> None:
        self.trace.write(tokens, logprobs)
        self._last_turn = tokens

    def slip(self, tokens: Tokens) -> None:
        """Add a turn that is not to be trained on."""
        self.trace.read(tokens)
        self._last_turn = tokens

    def choose(self, call: ToolCall, choices: Sequence[Sequence[ToolCall]]) -> list[Trace]:
        """Speak a call, but teach each of its choices by a fork for every value, which it returns.

        A choice is the call with each value in turn. Training on the value that was drawn would
        make the choice even only on average, and its noise would drown the rarer lessons.
        """
        before, own, forks = list(self.trace.tokens), self.syntax.write(call), []
        self.speak(own)
        for turns in ([self.syntax.write(one) for one in calls] for calls in choices):
            start = shared_length(turns)
            end = shared_length([turn[start:][::-1] for turn in turns]) - 1
            for turn in turns if len(set(turns)) > 1 else ():
                forks.append(fork := Trace([*before, *turn[:start]]))
                fork.write(turn[start : len(turn) - end])
                if turn == own:
                    self.trace.sampled = sorted(set(self.trace.sampled) - set(fork.sampled))
        return forks


def agent_syntax(model: str, tools: Sequence[ToolSpec], role: Role) -> Syntax:
    """A model's own syntax for tools, if it has one. If not, the role decides."""
    syntax = syntax_for(tokenizer := load_tokenizer(model), tools)
    return FileSyntax(tokenizer, tools) if syntax.name == "lines" and role == "writer" else syntax


def context_tokens(settings: AgentSettings, task: Task) -> int:
    more = settings.tokens_per_experiment * task.constraints.max_experiments
    return settings.max_context_tokens + more


def cached_usage(trace: Trace, said: Completion) -> Usage:
    """A turn's tokens, where those up to the end of the last turn are in the KV cache."""
    cached = trace.sampled[-1] + 1 if trace.sampled else 0
    return Usage(len(trace.tokens) - cached, len(said.tokens))


class TokenPolicy:
    """A policy that samples each turn as tokens, and parses its tool calls from them."""

    def __init__(
        self, settings: AgentSettings, task: Task, tools: Sequence[ToolSpec], complete: Complete
    ) -> None:
        self.dialogue = Dialogue(settings.model, tools, settings.role)
        self._context = context_tokens(settings, task)
        self._tokenizer = load_tokenizer(settings.model)
        self._complete = complete
        self.is_coding = self.dialogue.syntax.name == FileSyntax.name
        """Whether it is a writer that has not come to its choices, which follow `get_students`."""

    async def act(self, new: Sequence[Message]) -> Turn:
        dialogue = self.dialogue
        dialogue.hear(new)
        if len(dialogue.trace.tokens) >= self._context:
            return Turn(last=True)
        said, usage = await self._complete(dialogue.trace)
        dialogue.speak(said.tokens, said.logprobs)
        calls, text = dialogue.syntax.parse(said.tokens), self._tokenizer.decode(said.tokens)
        self.is_coding = self.is_coding and not any(call.name == "get_students" for call in calls)
        return Turn(tuple(calls), text, usage, said.tokens, said.logprobs)
