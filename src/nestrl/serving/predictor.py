"""A tuned student that answers new inputs, by the evaluator's own greedy rollouts."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import torch

from nestrl.engine.checkpoint import is_supported
from nestrl.engine.cores import using_idle_cores
from nestrl.rollouts.play import Rollout, roll_out
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.scoring.evaluator import batches
from nestrl.serving.source import Source, find_source, load_weights
from nestrl.store.models import model_config, model_folder
from nestrl.tasks.families import built_in_family, family_of
from nestrl.tasks.user.tools import UserTools
from nestrl.tuning.data.cutting import TokenLimit, fitted, fitted_chat
from nestrl.tuning.data.examples import prompt_of
from nestrl.tuning.data.names import cleaned, listed, plain_name
from nestrl.tuning.data.table import cell_text
from nestrl.types.errors import NestrlError, UserError
from nestrl.types.records import Chat, Problem, RolloutId, ToolCall, Transcript

Question = str | Chat
"""A prompt, or a conversation for a student with plain replies."""
_FAMILY_CHARACTERS = 800
_MAX_OUTAGES = 2
"""After so many outages in a batch, a tool's calls fail at once. Each takes three time-outs."""


class Predictor(ExitStack):
    """A loaded student. The process of its tools ends with the `with` block."""

    def __init__(
        self, run: str | Path, tools: str | Path | None, device: str, home: str | Path, trust: bool
    ) -> None:
        super().__init__()
        source = find_source(run, home, trust)
        weights = source.weights
        if not weights.is_student:
            raise UserError(
                f"{source.name} is not a student that nestrl trained; give a tune or its export, "
                "or use an agent with `nestrl episode --agent`"
            )
        weights.require_same_base()
        self.name = source.name
        self.format = PromptFormat.from_json(weights.saved_format(), weights.model)
        rows = self.format.rows
        self.inputs = rows.inputs if rows else ("prompt",)
        self.reads_chats = bool(self.format.replies and self.format.replies.reads_chats)
        self.flattens_chats = rows is not None and "prompt" in rows.inputs and not self.reads_chats
        """Whether it reads a chat as one text, with a `role: text` line for each turn."""
        self._characters = rows.max_characters if rows else _FAMILY_CHARACTERS
        most = rows.max_tokens if rows else None
        self._tokens = TokenLimit.of(most, weights.model) if most else None
        self._run_tool = self._open_tools(source, Path(tools) if tools else None)
        self._new_sampler = load_weights(weights, device, "auto" if source.was_bf16 else None)
        if is_supported(model_config(model_folder(weights.model))):
            # The tree engine takes idle cores itself, and gives them up when others come.
            self.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)

    def prompt(self, cells: Mapping[str, str]) -> str:
        """A row's prompt, cleaned and cut as in training. It is empty if the cells are."""
        return prompt_of(cells, self.inputs, self._characters, self._tokens)

    def question(self, text: str) -> Question:
        """What the student reads for a text. It is empty if the text is."""
        if not (self.reads_chats and self.format.replies and (said := cleaned(cell_text(text)))):
            return self.prompt_from_text(text)
        functions = self.format.replies.offered(None)
        return self.fitted(
            Chat(messages=[{"role": "user", "content": said}], functions=[*functions])
        )

    def fitted(self, chat: Chat) -> Chat:
        """The chat, cut as in training. One that the student cannot read or answer is refused."""
        assert self.format.replies
        most = self.format.replies.max_chat_tokens
        chat = fitted_chat(chat, most, lambda one: len(self.format.opening("", one)))
        if len(self.format.opening("", chat)) > most:
            raise UserError(
                f"tools: they and the last calls need over {most:,} tokens; offer fewer"
            )
        self.format.constraint(chat)
        return chat

    def prompt_from_text(self, text: str) -> str:
        """A text's prompt. Several inputs come as a JSON object, or as a `name: text` line each.

        Any other text is a chat's `prompt`, or else the last input.
        """
        names, text = list(map(plain_name, self.inputs)), cell_text(text)
        if len(names) == 1 or text.lstrip().startswith(tuple(f"{name}:" for name in names)):
            if self._tokens:
                return fitted(line_parts(cleaned(text), names), self._characters, *self._tokens)
            return prompt_of({"text": text}, ["text"], self._characters)
        cells = dict.fromkeys(names, "") | {"prompt" if self.flattens_chats else names[-1]: text}
        with suppress(ValueError, RecursionError, AttributeError):
            fields = {plain_name(k): cell_text(value) for k, value in json.loads(text).items()}
            # What a chat's user says may be JSON of its own.
            cells = cells if self.flattens_chats and "prompt" not in fields else fields
        if missing := [name for name in self.inputs if plain_name(name) not in cells]:
            raise UserError(f"the JSON object lacks {listed(missing)}; add it, even if empty")
        return self.prompt({name: cells[plain_name(name)] for name in self.inputs})

    def answer(self, questions: Sequence[Question]) -> Iterator[Rollout | NestrlError]:
        """Each question's rollout, in order, or the error of a tool's outage that it met."""
        problems = [
            Problem(prompt="a chat", answer="unknown", conversation=asked)
            if isinstance(asked, Chat)
            else Problem(prompt=asked, answer="unknown", world={})
            for asked in questions
        ]
        for batch in batches(problems) if problems else ():
            env = _LiveEnvironment(self._run_tool)
            with using_idle_cores():
                rollouts = roll_out(self._new_sampler(), env, self.format, batch, 0)
            for id_, rollout in enumerate(rollouts):
                yield env.failed.get(id_, rollout)

    def _open_tools(self, source: Source, file: Path | None) -> Callable[[ToolCall], str]:
        rows = self.format.rows
        if file and not (rows and rows.tools):
            raise UserError(f"--tools: {self.name} was tuned with no tools file; leave it out")
        if rows is None or not rows.tools:
            return _family_tools(source) if rows is None else lambda call: "error: no such tool"
        wanted = [tool.signature for tool in rows.tools]
        # Only a run's manifest is vouched for, so the saved format never chooses a file to run.
        if file is None and (task := source.task()) and task.rows:
            source.require_trust(task)
            file = task.rows.tools_file
        if file is None or not file.expanduser().is_file():
            cause = f"{file}: no such file" if file else f"{self.name} uses tools"
            raise UserError(f"{cause}; give --tools FILE.py, with {', '.join(wanted)}")
        tools = UserTools(file.expanduser().resolve(), rows.calls)
        self.callback(tools.close)
        defined = {tool.signature for tool in tools.describe()}
        if missing := [signature for signature in wanted if signature not in defined]:
            tools.close()
            raise UserError(f"{file}: the student calls {', '.join(missing)}; define it so")
        return lambda call: tools.call_afresh(call.name, list(call.args.values()))


def line_parts(text: str, names: Sequence[str]) -> list[tuple[str, str]]:
    """The heading and text of each `name: text` line, to be cut as a row's cells are."""
    if len(names) == 1:
        return [("", text)]
    heading = "|".join(f"{re.escape(name)}: " for name in names)
    lines = re.split(f"\n(?={heading})", text)
    return [re.findall(f"(?s)^({heading}|)(.*)", line)[0] for line in lines]


def _family_tools(source: Source) -> Callable[[ToolCall], str]:
    """A family's tools. Only those that read no world, as a calculator, serve a new question."""
    task = source.task()
    source.require_trust(task)
    name = str(source.export_record().get("family"))
    family = family_of(task) if task else built_in_family(name)
    if family is None or family.example(family.default_level).world:
        raise UserError(
            f"{source.name}: its tools need a world that only its family can make, so it cannot "
            "answer new questions; use `nestrl tune` for a student that can"
        )
    return lambda call: family.run({}, call)


class _LiveEnvironment:
    """The tools of one batch. Results are kept no longer, since the user's data changes."""

    def __init__(self, run_tool: Callable[[ToolCall], str]) -> None:
        self.failed: dict[RolloutId, NestrlError] = {}
        self._run_tool = run_tool
        self._results: dict[tuple[str, ...], str | NestrlError] = {}
        self._outages: dict[str, list[NestrlError]] = defaultdict(list)

    def open(self, problems: Sequence[Problem]) -> list[RolloutId]:
        return list(range(len(problems)))

    def call(self, calls: Sequence[tuple[RolloutId, ToolCall]]) -> list[str]:
        return ["error" if id_ in self.failed else self._result(id_, call) for id_, call in calls]

    def score(self, done: Mapping[RolloutId, Transcript]) -> list[float | None]:
        return [None] * len(done)

    def _result(self, id_: RolloutId, call: ToolCall) -> str:
        key, outages = (call.name, *call.args.values()), self._outages[call.name]
        if key not in self._results and len(outages) < _MAX_OUTAGES:
            try:
                self._results[key] = self._run_tool(call)
            except NestrlError as error:
                self._results[key] = error
                outages.append(error)
        result = self._results[key] if key in self._results else outages[-1]
        if isinstance(result, NestrlError):
            self.failed[id_], result = result, "error"
        return result
