"""Students for the tests of predict, serve and export."""

from pathlib import Path

import nestrl
from nestrl.engine.lora import Adapter
from nestrl.engine.model import load_model
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.store.files import read_lines, write_json
from nestrl.tasks.families import rows_family
from nestrl.tuning.data.files import write_table
from nestrl.types.task import Rows
from nestrl.types.training import Lora

LABELS = {"=1+1": ["red", "blue"], "<script>|x": ["cat", "dog"], "<script>|y": ["Tom", "Sue"]}
FILLER = "the of is and what who".split()
SECRET = "t0ken-in-the-tools-file"
PETS = dict(zip("Tom Sue Ann Bob Eva Max Kim Joe".split(), ["cat", "dog"] * 4, strict=True))
# Nano students learnt this tool and these questions in pretraining.
WORDINGS = (
    "What is {}'s pet?",
    "Find {}'s pet.",
    "Which pet does {} have?",
    "Tell me the pet of {}.",
)
TOM, SUE = WORDINGS[0].format("Tom"), WORDINGS[0].format("Sue")
TOOLS = f"""
from pathlib import Path

API_TOKEN = "{SECRET}"

def lookup(name: str, field: str) -> str:
    state = Path(__file__).with_name("state")
    said = state.read_text() if state.exists() else ""
    if said == f"down for {{name}}":
        raise ConnectionError(API_TOKEN)
    return "dog" if said == "all dogs" else {PETS}[name]
"""


def _tune(home, name, columns, rows, overrides, **options):
    write_table(file := home.parent / f"{name}.csv", columns, rows)
    settings = nestrl.load_settings(overrides={"workers": 0, **overrides})
    return nestrl.tune(file, student="nano-large", settings=settings, home=home, **options)


def tune_labels(home):
    pairs = [(a, b) for a in FILLER for b in FILLER if a != b]
    rows = [
        (f"{a} {b}", f"{b} {words[n % 2]}", label)
        for n, (a, b) in enumerate(pairs)
        for label, words in LABELS.items()
    ]
    *inputs, label = columns = ("subject", "body", "<b>label</b>")
    plan = {"tune.labels": {"epochs": 4, "lr": 5e-3}}
    return _tune(home, "a", columns, rows, plan, inputs=inputs, label=label)


def tune_with_tools(home):
    (tools := home.parent / "people.py").write_text(TOOLS)
    rows = [(text.format(name), pet) for text in WORDINGS for name, pet in PETS.items()]
    shown = [(f"Find {name}'s pet?", pet, f"lookup({name}, pet)") for name, pet in PETS.items()]
    write_table(examples := home.parent / "shown.csv", ("text", "label", "calls"), shown)
    plan = {"tune.grpo_steps": 0, "tune.fit_tokens": 0}
    return _tune(home, "b", ("text", "label"), rows, plan, tools=tools, examples=examples)


def scored(tuned):
    return read_lines(tuned.run_dir / "predictions.jsonl")


def bare_student(base, **rows):
    """An untrained adapter in the folder `bare`, with the format of a tune."""
    columns = {"inputs": ("text",), "label": "total", "max_characters": 99, "scorer": "label"}
    form = PromptFormat.of(rows_family(Rows(folder=Path(), **columns | rows)), 1, str(base))
    model = load_model(str(base), "cpu")
    Adapter.new(model.shapes, Lora(), 0, model.device).save(Path("bare"), str(base))
    write_json(Path("bare/prompt_format.json"), form.to_json())
    return form


def own_tools():
    Path("mine.py").write_text(TOOLS)
    return Path("mine.py")
