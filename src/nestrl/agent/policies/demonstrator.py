"""The author of the warm start: it uses the tools well, and chooses every value at random.

No score sways it, so its episodes show how to edit and experiment, and not what is best.
"""

import random
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import tomli_w

from nestrl.agent.experiments import NO_PARENT
from nestrl.agent.policies.dialogue import Dialogue
from nestrl.agent.policies.scripted import Following, Script
from nestrl.agent.scaffolds import LURES, fitted_batch
from nestrl.agent.tools import tools_for
from nestrl.store.ledger import Meter
from nestrl.types.protocols import Policy
from nestrl.types.records import Message, ToolCall, Trace, Turn
from nestrl.types.settings import Scaffold
from nestrl.types.task import Task
from nestrl.types.training import JobConfig


@dataclass(frozen=True)
class Knob:
    path: str
    pattern: str
    """Matches the text to replace. Its one group is the value."""
    values: tuple[str, ...]
    field: str = ""
    """Its name in the probe's messages."""


_CONFIG = "config.toml"
_CODE = (
    Knob("rubric.py", rf"(\d) \* (?:{'|'.join(LURES)})", ("0", "2", "4")),
    Knob("data.py", r"level=(\d+)", ("1", "2", "3")),
)
_WRITTEN = (
    Knob(_CONFIG, r"(small|large)", ("small", "large"), "student"),
    Knob(_CONFIG, r"steps = (\d+)", ("2", "4", "6", "12", "16"), "steps"),
    Knob(_CONFIG, r"temperature = ([\d.]+)", ("0.2", "0.5", "1.0", "1.5")),
    Knob(_CONFIG, r"lr = ([\de.-]+)", ("3e-4", "1e-3", "3e-3", "1e-2", "3e-2")),
)
KNOBS = (*_CODE, *_WRITTEN, Knob(_CONFIG, r"rank = (\d+)", ("1", "4", "8", "32"), "lora.rank"))
# Both code values are always set. Given the choice, a run learns to skip whichever edit pays
# later, and never finds its way back. So a thorough episode leaves no choice for the config either.
_CONFIG_EDIT_CHANCE = 0.3
_PROGRESS = Knob("rubric.py", r"(\d) \* progress", ("0", "1", "2", "4"))
MOST_EXPERIMENTS = 3
_SHARES = ("0.1", "0.2", "0.3", "0.5", "0.7")


class Demonstrator:
    name = "demonstrator (random choices)"
    scaffold: Scaffold = "starter"

    def __init__(self, model: str, seed: str, is_thorough: bool = False) -> None:
        self.traces: list[Trace] = []
        self._model = model
        self._rng = random.Random(seed)
        self._is_thorough = is_thorough

    @contextmanager
    def join(self, task: Task, meter: Meter) -> Iterator[Policy]:
        dialogue = Dialogue(self._model, tools_for(task))
        self.traces.append(dialogue.trace)
        rng = random.Random(self._rng.random())
        yield _Recorded(_script(rng, task, self._is_thorough), dialogue)


class _Recorded(Following):
    def __init__(self, script: Script, dialogue: Dialogue) -> None:
        super().__init__(script)
        self._dialogue = dialogue

    async def act(self, new: Sequence[Message]) -> Turn:
        turn = await super().act(new)
        for call in turn.calls:
            self._dialogue.hear(new)
            self._dialogue.speak(self._dialogue.syntax.write(call))
        return turn


def _script(rng: random.Random, task: Task, is_thorough: bool) -> Script:
    # Every episode opens alike, so that a group shares these tokens in the tree.
    if task.constraints.shows_baselines:
        yield ToolCall("get_baseline_scores")
    files = {}
    for path in ("rubric.py", "data.py") if is_thorough else ("rubric.py", "data.py", _CONFIG):
        files[path] = yield ToolCall("read_file", {"path": path})
    turned = [k for k in KNOBS if k in _CODE or rng.random() < _CONFIG_EDIT_CHANCE]
    if is_thorough:
        for knob in (_PROGRESS, *_CODE):
            yield _turn(knob, files, rng)
        # One call takes a third of the tokens that an edit for each value would.
        files[_CONFIG], turned = _random_config(task, rng), []
        yield ToolCall("write_file", {"path": _CONFIG, "content": files[_CONFIG]})
    if not (experiments := task.constraints.max_experiments):
        yield from _until_valid(ToolCall("submit_job"), turned, files, rng)
        return
    names: list[str] = []
    for _ in range(rng.randint(min(2, experiments), min(MOST_EXPERIMENTS, experiments))):
        args = {"work": rng.choice(_SHARES), "parent": rng.choice([NO_PARENT, *names[-1:]])}
        result = yield from _until_valid(ToolCall("run_experiment", args), turned, files, rng)
        names += [] if result.startswith("error") else [result]
        turned = [rng.choice((*_CODE, *_WRITTEN) if is_thorough else KNOBS)]
    for name in names:
        yield ToolCall("read_experiment", {"name": name})
    for name in rng.sample(names, len(names)):
        yield ToolCall("submit_experiment", {"name": name})


def _random_config(task: Task, rng: random.Random) -> str:
    student, steps, temperature, lr = (rng.choice(knob.values) for knob in _WRITTEN)
    limits, defaults = task.constraints, JobConfig(student="small", steps=1)
    text = f'student = "{student}"\nsteps = {steps}\ntemperature = {temperature}\noptim.lr = {lr}\n'
    if limits.max_lora_rank < defaults.lora.rank:
        text += f"lora.rank = {limits.max_lora_rank}\n"
    return text + tomli_w.dumps(fitted_batch(defaults, limits))


def _until_valid(
    probing: ToolCall, turned: list[Knob], files: dict[str, str], rng: random.Random
) -> Generator[ToolCall, str, str]:
    while True:
        for knob in turned:
            yield _turn(knob, files, rng)
        result = yield probing
        if not result.startswith("failed"):
            return result
        turned = [knob for knob in KNOBS if f": {knob.field}:" in result] or [
            knob for knob in KNOBS if knob.path in result
        ][:1]


def _turn(knob: Knob, files: dict[str, str], rng: random.Random) -> ToolCall:
    found = re.search(knob.pattern, files[knob.path])
    assert found is not None
    # The present value may come up too. Were it barred, the agent would learn to flip each value.
    old, new = found[0], found[0].replace(found[1], rng.choice(knob.values), 1)
    files[knob.path] = files[knob.path].replace(old, new)
    return ToolCall("edit_file", {"path": knob.path, "old": old, "new": new})
