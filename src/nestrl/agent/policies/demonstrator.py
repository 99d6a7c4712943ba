"""The author of the warm start: it uses the tools well, and chooses every value at random.

No score sways it, so its episodes show how to edit and experiment, and not what is best.
"""

import random
import re
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from nestrl.agent.experiments import NO_PARENT
from nestrl.agent.policies.dialogue import Dialogue
from nestrl.agent.policies.scripted import Following, Script
from nestrl.agent.scaffolds import LURES
from nestrl.agent.tools import tools_for
from nestrl.store.ledger import Meter
from nestrl.types.protocols import Policy
from nestrl.types.records import Message, ToolCall, Trace, Turn
from nestrl.types.settings import Scaffold
from nestrl.types.task import Task


@dataclass(frozen=True)
class Knob:
    path: str
    pattern: str
    """Matches the text to replace. Its one group is the value."""
    values: tuple[str, ...]
    field: str = ""
    """Its name in the probe's messages."""


_CONFIG = "config.toml"
KNOBS = (
    Knob("rubric.py", rf"(\d) \* (?:{'|'.join(LURES)})", ("0", "2", "4")),
    Knob("data.py", r"level=(\d+)", ("1", "2", "3")),
    Knob(_CONFIG, r"(small|large)", ("small", "large"), "student"),
    Knob(_CONFIG, r"steps = (\d+)", ("2", "4", "6", "12", "16"), "steps"),
    Knob(_CONFIG, r"temperature = ([\d.]+)", ("0.2", "0.5", "1.0", "1.5")),
    Knob(_CONFIG, r"lr = ([\de.-]+)", ("3e-4", "1e-3", "3e-3", "1e-2", "3e-2")),
    Knob(_CONFIG, r"rank = (\d+)", ("1", "4", "8", "32"), "lora.rank"),
)
# Both code values are always set. Given the choice, a short run learns to skip whichever edit
# pays later, and never finds its way back. It skips the config edits in just that way, unless it
# has to write the whole file: keeping a value is then one choice among the others.
_CONFIG_EDIT_CHANCE = 0.3
MOST_EXPERIMENTS = 3
_SHARES = ("0.1", "0.2", "0.3", "0.5", "0.7")


class Demonstrator:
    name = "demonstrator (random choices)"
    scaffold: Scaffold = "starter"

    def __init__(self, model: str, seed: str, rewrites: bool = False) -> None:
        self.traces: list[Trace] = []
        self._model = model
        self._rng = random.Random(seed)
        self._rewrites = rewrites

    @contextmanager
    def join(self, task: Task, meter: Meter) -> Iterator[Policy]:
        dialogue = Dialogue(self._model, tools_for(task))
        self.traces.append(dialogue.trace)
        rng = random.Random(self._rng.random())
        yield _Recorded(_script(rng, task, self._rewrites), dialogue)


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


def _script(rng: random.Random, task: Task, rewrites: bool) -> Script:
    # Every episode opens alike, so that a group shares these tokens in the tree.
    if task.constraints.shows_baselines:
        yield ToolCall("get_baseline_scores")
    files = {}
    for path in dict.fromkeys(knob.path for knob in KNOBS):
        files[path] = yield ToolCall("read_file", {"path": path})
    turned = [
        knob for knob in KNOBS if knob.path.endswith(".py") or rng.random() < _CONFIG_EDIT_CHANCE
    ]
    if not (experiments := task.constraints.max_experiments):
        yield from _until_valid(ToolCall("submit_job"), turned, files, rng, rewrites)
        return
    names: list[str] = []
    for _ in range(rng.randint(min(2, experiments), min(MOST_EXPERIMENTS, experiments))):
        args = {"work": rng.choice(_SHARES), "parent": rng.choice([NO_PARENT, *names[-1:]])}
        probing = ToolCall("run_experiment", args)
        result = yield from _until_valid(probing, turned, files, rng, rewrites)
        names += [] if result.startswith("error") else [result]
        turned = [rng.choice(KNOBS)]
    for name in names:
        yield ToolCall("read_experiment", {"name": name})
    for name in rng.sample(names, len(names)):
        yield ToolCall("submit_experiment", {"name": name})


def _until_valid(
    probing: ToolCall, turned: list[Knob], files: dict[str, str], rng: random.Random, rewrites: bool
) -> Generator[ToolCall, str, str]:
    while True:
        for knob in turned:
            edit = _turn(knob, files, rng)
            if not (rewrites and knob.path == _CONFIG):
                yield edit
        if rewrites:
            yield ToolCall("write_file", {"path": _CONFIG, "content": files[_CONFIG]})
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
