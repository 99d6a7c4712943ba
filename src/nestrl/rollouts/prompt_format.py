"""The prompt format of a task and student. Training, scoring and serving use the same one."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from nestrl.rollouts.chat import ChatSyntax, chat_template
from nestrl.rollouts.constrained import Constraint
from nestrl.rollouts.grammars import reply_grammar
from nestrl.rollouts.syntax import ReplySyntax, Syntax, call_line, result_line, syntax_for
from nestrl.rollouts.tokenizer import ChatTokenizer, load_tokenizer
from nestrl.store.models import fingerprint
from nestrl.tasks.family import Family, TokenBudget
from nestrl.types.errors import UserError
from nestrl.types.records import (
    Chat,
    Exchange,
    Json,
    Message,
    Problem,
    Tokens,
    ToolCall,
    ToolSpec,
    Trace,
    Transcript,
)
from nestrl.types.task import Replies, Rows

ANSWER = ToolSpec("answer", "Give the final answer. This ends your work.", ("value",))
_LAST_ANSWER = "the last answer(value) call of the first turn that has one"
_NOT_FOR_SERVING = {"folder", "longest_answer", "shots", "tools"}


@dataclass(frozen=True)
class PromptFormat:
    preamble: tuple[tuple[str, str], ...]
    """The system prompt and any worked example, as roles and contents."""
    tools: tuple[ToolSpec, ...]
    syntax: Syntax
    max_turns: int
    max_turn_tokens: int
    rows: Rows | None = None
    """The columns, labels, scorer and tools file of a task made from rows."""
    budget: TokenBudget = field(default_factory=TokenBudget)
    whole_labels: bool = True
    """Whether the likeliest whole label wins. Older tunes were scored token by token."""
    tokenizer: ChatTokenizer | None = None
    base_fingerprint: str | None = None
    """The fingerprint of the student that was trained, in a format that was read back."""

    @classmethod
    def of(cls, family: Family, level: int, student: str) -> "PromptFormat":
        tools, tokenizer = (*family.specs, ANSWER), load_tokenizer(student)
        syntax = _syntax(tokenizer, tools, is_chat=bool(family.runner))
        by_line = syntax.name == "lines"
        preamble = family.preamble(by_line)
        if replies := family.rows and family.rows.replies:
            # The instruction goes into the template, so that no client has to send it.
            syntax = ChatSyntax(tokenizer, chat_template(tokenizer, preamble[0][1], replies))
            preamble = preamble[1:]
        for example in family.examples(level) if by_line else ():
            preamble += (("user", example.prompt), ("assistant", as_lines(family.solve(example))))
        turn_tokens = family.turn_tokens(level, lambda text: len(syntax.write(answer_call(text))))
        limits = family.max_turns(level), turn_tokens + syntax.overhead_tokens
        return cls(
            preamble, tools, syntax, *limits, family.rows, family.budget(level), tokenizer=tokenizer
        )

    @classmethod
    def from_json(cls, saved: Mapping[str, Any], student: str) -> "PromptFormat":
        """Read what `to_json` wrote. `student` is the model whose tokenizer to use."""
        try:
            if saved["format"] != 1:
                raise ValueError(f"format {saved['format']} is another release's")
            tools = TypeAdapter(tuple[ToolSpec, ...]).validate_python(saved["tools"])
            tokenizer = load_tokenizer(student, is_legacy="tokenizer" not in saved)
            syntax = _syntax(tokenizer, tools, is_chat=saved["syntax"] == ReplySyntax.name)
            if saved["syntax"] == ChatSyntax.name:
                syntax = ChatSyntax(tokenizer, str(saved["template"]))
            if syntax.name != saved["syntax"]:
                raise ValueError(f"{student} does not use the {saved['syntax']} syntax")
            preamble = tuple((message["role"], message["content"]) for message in saved["preamble"])
            rows = saved.get("rows") and Rows(**saved["rows"], folder=Path(), tools=tools[:-1])
            limits = int(saved["max_turns"]), int(saved["max_turn_tokens"])
            budget = TypeAdapter(TokenBudget).validate_python(saved.get("room", {}))
        except (KeyError, TypeError, ValueError) as error:
            cause = f"{type(error).__name__}: {str(error).splitlines()[0]}"
            raise UserError(f"prompt_format.json: {cause}; use the one that was saved") from None
        whole_labels = bool(saved.get("whole_labels", not (rows and rows.labels)))
        base = tokenizer, saved.get("base_fingerprint")
        return cls(preamble, tools, syntax, *limits, rows or None, budget, whole_labels, *base)

    @cached_property
    def choices(self) -> dict[tuple[int, ...], str]:
        """Each label, by the tokens of the turn that answers with it."""
        labels = self.rows.labels or () if self.rows else ()
        return {tuple(self.syntax.write(answer_call(label))): label for label in labels}

    @property
    def replies(self) -> Replies | None:
        return self.rows.replies if self.rows else None

    @property
    def max_rollout_tokens(self) -> int:
        """A rollout's most tokens. It is ample, and bounds the memory that wordy tools can take."""
        prompt, _, result = self.budget
        if rows := self.rows:
            prompt, result = rows.max_tokens or rows.max_characters, rows.calls.result_characters
        most = len(self.opening("")) + prompt + self.max_turns * (2 * self.max_turn_tokens + result)
        if self.tokenizer and not self.tokenizer.is_legacy:
            return min(most, self.tokenizer.context - self.max_turn_tokens)
        return most

    def opening(self, prompt: str, chat: Chat | None = None) -> Tokens:
        if isinstance(self.syntax, ChatSyntax):
            return self.syntax.conversation(*self._conversation(prompt, chat))
        return self.syntax.opening([*self.preamble, ("user", prompt)])

    def constraint(self, chat: Chat | None) -> Constraint | None:
        """What keeps a greedy plain reply to its schema, its tags or the functions on offer."""
        if not (isinstance(self.syntax, ChatSyntax) and self.replies and self.tokenizer):
            return None
        grammar = reply_grammar(self.replies, chat, self.tokenizer)
        return Constraint(grammar, self.tokenizer, self.syntax.end) if grammar else None

    def _conversation(self, prompt: str, chat: Chat | None) -> tuple[list[Json], list[Json]]:
        """The messages and the functions."""
        assert self.replies
        own = chat.messages if chat else [{"role": "user", "content": prompt}]
        shots = [{"role": role, "content": text, "weight": 0} for role, text in self.preamble]
        return [*shots, *own], self.replies.offered(chat)

    def trace(self, problem: Problem, shown: Transcript) -> Trace:
        """A demonstration as the tokens that a student would have read and written."""
        if isinstance(self.syntax, ChatSyntax):
            asked = self._conversation(problem.prompt, problem.conversation)
            return self.syntax.trace(*asked, shown.answer or "")
        trace = Trace(list(self.opening(problem.prompt)))
        for step in shown.exchanges:
            trace.write(written := self.syntax.write(step.call))
            trace.read(self.syntax.replies(written, [Message("tool", step.result)]))
        trace.write(self.syntax.write(answer_call(shown.answer)))
        return trace

    def to_json(self) -> dict[str, Any]:
        rows = self.rows and self.rows.model_dump(mode="json", exclude=_NOT_FOR_SERVING)
        return {
            "format": 1,
            "syntax": self.syntax.name,
            "preamble": [{"role": role, "content": text} for role, text in self.preamble],
            "tools": [
                {key: value for key, value in asdict(tool).items() if value != {}}
                for tool in self.tools
            ],
            "answer_rule": "the whole reply" if self.replies else _LAST_ANSWER,
            **({"template": self.syntax.template} if isinstance(self.syntax, ChatSyntax) else {}),
            "max_turns": self.max_turns,
            "max_turn_tokens": self.max_turn_tokens,
            **({"rows": rows} if rows else {}),
            **({"room": self.budget._asdict()} if self.budget != TokenBudget() else {}),
            **({"whole_labels": True} if self.choices and self.whole_labels else {}),
            **self._base(),
        }

    def _base(self) -> dict[str, str]:
        if self.tokenizer is None or self.tokenizer.is_legacy:
            return {}
        found = self.base_fingerprint or fingerprint(str(self.tokenizer.folder))
        return {"tokenizer": "transformers", "base_fingerprint": found}


def _syntax(tokenizer: ChatTokenizer, tools: Sequence[ToolSpec], is_chat: bool) -> Syntax:
    return ReplySyntax(tokenizer, tools[:-1]) if is_chat else syntax_for(tokenizer, tools)


def exchange_lines(exchanges: Iterable[Exchange]) -> str:
    return "".join(f"{call_line(step.call)}\n{result_line(step.result)}" for step in exchanges)


def as_lines(shown: Transcript) -> str:
    return f"{exchange_lines(shown.exchanges)}{call_line(answer_call(shown.answer))}\n"


def answer_call(answer: str | None) -> ToolCall:
    return ToolCall(ANSWER.name, {"value": answer or ""})
