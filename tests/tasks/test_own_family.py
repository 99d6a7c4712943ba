"""A user's own family, and the researcher's tutorial."""

import json
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest

import nestrl
from nestrl.agent_env import scaffolds
from nestrl.jobs.client import JobClient
from nestrl.jobs.probe import probe
from nestrl.nano.demonstrations import demonstrate
from nestrl.outer.sft_traces import load_sft_traces
from nestrl.rollouts.students import unseen_notice
from nestrl.store.home import Home
from nestrl.tasks.catalog import find_task
from nestrl.tasks.families import find_family
from nestrl.tasks.own_family import TEMPLATE
from nestrl.types.settings import SandboxSettings, Students, TaskSettings
from stored_formats import copy_of_home
from tutorials import ROOT, commands, run

SOURCE = TEMPLATE.read_text()
LOOKUP = 'return world.get(town, {}).get(good, "error: no deal")'


def written(source=SOURCE, name="barter.py"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(source)
    return find_task(name, TaskSettings())


def line_of(text):
    return SOURCE[: SOURCE.index(text)].count("\n") + 1


def test_the_tutorial(smollm, served_home, capsys):
    """The workers were started before the family was written, and in another folder."""
    ctx = ["--home", served_home, "--set", "workers=0", "--set", "tasks.splits.hidden=16"]
    ctx += ["--set", "students.large=runs/models/nano-small"]
    shrunk = {
        "tasks": [],
        "pretrain": ["--steps", 1, "--size", "small"],
        "episode": [*ctx, "--set", "recipe.steps=1"],
        "train": [*ctx, "--steps", 1, "--groups", 1, "--group-size", 2],
    }
    page = commands("tutorial-family.md")
    _, _, pretrained, episode, trained = (run(words, *shrunk[words[1]]) for words in page)
    record = json.loads(Path(pretrained["students"]["small"], "pretraining.json").read_text())
    assert (len(record["families"]), record["families"][-1]) == (7, "barter")
    assert (episode["task"], episode["outcome"]) == ("barter", "trained")
    results = [json.loads(p.read_text()) for p in Path(trained["run_dir"]).rglob("result.json")]
    assert [(r["task"], r["outcome"] != "fault") for r in results] == [("barter", True)] * 2
    assert all(r["reward"] == (r["post"] or 0) - r["best_pre"] for r in results)
    assert "nano students" not in capsys.readouterr().err
    tutorial = (ROOT / "docs/start/tutorial-family.md").read_text()
    shown = tutorial.split("```python\n")[1].split("```")[0]
    assert set(shown.splitlines()) < set(
        Path("examples/research/reward.py").read_text().split("\n")
    )


def test_students_that_have_not_seen_it_are_reported_once(served_home, capsys):
    written()
    flags = ["--home", served_home, "--set", "workers=0", "--set", "tasks.splits.hidden=4"]
    flags += ["--set", "recipe.steps=1", "--episodes", 2]
    run(["nestrl", "evaluate", "--task", "barter.py", "--agent", "recipe"], *flags)
    command = f"`nestrl pretrain --add {Path('barter.py').resolve()}`"
    assert capsys.readouterr().err.count(command) == 1


def test_students_of_another_version_are_reported():
    task, student = written(), Path("student").resolve()
    student.mkdir()
    (student / "config.json").write_text("{}")
    record = {"families": ["barter"], "versions": {"barter": find_family(task.family).version}}
    (student / "pretraining.json").write_text(json.dumps(record))
    students = Students(small=str(student), large=str(student))
    assert unseen_notice(task, students) is None
    assert "another version" in unseen_notice(written(f"{SOURCE}# More.\n"), students)
    assert "`nestrl pretrain`" in unseen_notice(find_task("triage", TaskSettings()), students)


@pytest.mark.slow
def test_an_edit_to_a_tool_alone_gives_new_jobs_and_baselines():
    def job(source):
        task, sandbox = written(source), SandboxSettings()
        files = scaffolds.starter(task)
        client = JobClient(Home("runs"), nestrl.load_settings(), lambda: None)
        return client.job(task, files, probe(files, task, sandbox, 0), ["hidden"], 0)

    first, again, edited = job(SOURCE), job(SOURCE), job(SOURCE.replace("no deal", "no dice"))
    assert first.id == again.id != edited.id
    assert first.splits == again.splits != edited.splits
    assert "no dice" in edited.files["generator.py"]
    with pytest.raises(nestrl.UserError, match="edited since the task was read"):
        find_family(f"barter.py#{find_family(first.task.family).version}")


def test_a_task_file_finds_the_family_beside_it():
    direct = written(name="mine/barter.py")
    Path("mine/easy.toml").write_text('family = "barter.py"\nlevel = 2\n')
    task = find_task("mine/easy.toml", TaskSettings())
    assert (task.name, task.level, task.family) == ("easy", 2, direct.family)


def test_its_episodes_are_not_imitated_while_it_is_held_out():
    home = copy_of_home()
    path = home.root / "episode/manifest.json"
    task = written().model_dump(mode="json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"task": task}))
    written(SOURCE.replace("no deal", "no dice"))
    held = {"outer.hold_out": ["barter.py"], "warm_start.imitate": ["episode"]}
    with pytest.raises(nestrl.UserError, match="1 are of a held-out family"):
        load_sft_traces(home, nestrl.load_settings(overrides=held))


@pytest.mark.slow
def test_an_entry_point_names_a_family_in_any_process(tmp_path, monkeypatch):
    site = tmp_path / "site"
    (site / "mine-1.dist-info").mkdir(parents=True)
    (site / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
    points = "[nestrl.families]\nswaps = my_swaps\nlost = not_there\n"
    (site / "mine-1.dist-info/entry_points.txt").write_text(points)
    (site / "my_swaps.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(site)
    task = find_task("swaps", TaskSettings())
    code = f"from nestrl.tasks.families import *; print(find_family({task.family!r}).name)"
    env = os.environ | {"PYTHONPATH": str(site)}
    assert subprocess.check_output([sys.executable, "-c", code], env=env, cwd="/") == b"swaps\n"
    (site / "my_swaps.py").write_text(f"{SOURCE}# More.\n")
    assert find_task("swaps", TaskSettings()).family != task.family
    with pytest.raises(nestrl.UserError, match="entry point lost: not_there is no module"):
        find_task("lost", TaskSettings())


@pytest.mark.slow
def test_a_family_of_another_shape_gets_a_starter_and_demonstrations(capsys):
    """Its tool has state, no argument and no word in its result, and it prints."""
    task = written(
        "from dataclasses import dataclass\n"
        "DESCRIPTION, TOOLS = 'Count the knocks.', []\n"
        "@dataclass\nclass Door:\n    number: int\n"
        "def make_problem(rng, level):\n"
        "    print('drawing')\n"
        "    door = Door(rng.randrange(9999))\n"
        "    return dict(prompt=str(door), answer=level, world=[], solution=[['knock']] * level)\n"
        "def knock(world):\n    world.append(1)\n    return '!' * len(world)\n"
        "TOOLS += [knock]\n"
    )
    assert probe(scaffolds.starter(task), task, SandboxSettings(), 0).problems
    family, rng = find_family(task.family), random.Random(0)
    shown = [demonstrate(family, family.problem(rng, 3), rng) for _ in range(200)]
    assert {transcript.answer for transcript in shown} == {"3", "nothing"}
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("old", "new", "at", "cause"),
    [
        ("LEVEL = 3", "LEVEL = = 3", "LEVEL = 3", "SyntaxError: invalid syntax"),
        ("import random", "import randum", "import random", "No module named 'randum'"),
        ("import random", "raise SystemExit(3)", "import random", "SystemExit: 3"),
        ("MAX_LEVEL = 6", "MAX_LEVEL = 9", "rng.sample(TOWNS", "ValueError: .*at level 9"),
        (LOOKUP, "return world[town][good]", LOOKUP, "KeyError: '\\?'.*return an error as text"),
        (LOOKUP, "return 7", "def trade", "trade: returned 7; return text"),
        ("def trade(world", "def trade(state", "def trade", r"define trade\(world, \.\.\.\)"),
        ("rng.sample(GOODS", "random.sample(GOODS", "def make", "use only rng"),
        ('"answer": goods[-1]', '"reply": goods[-1]', "def make", "answer: missing"),
        ("{given: got}", "{given, got}", "def make", "set is not JSON"),
        ('["trade", given, town]', '["trade", given]', "def make", "is not .tool, argument"),
        ("_ in deals]", "_ in deals * 2]", "def make", "2 calls at level 1"),
        ("def make_problem", "def problem", None, "make_problem: missing"),
        ("TOOLS = [trade]", "TOOLS = trade", None, "TOOLS: missing or not functions"),
        ("DESCRIPTION =", "ABOUT =", None, "DESCRIPTION: missing"),
        ("LEVEL = 3", "LEVEL = 7", None, "LEVEL: 7 is over MAX_LEVEL"),
    ],
)
def test_a_mistake_gives_file_line_and_cause(old, new, at, cause):
    place = f":{line_of(at)}" if at else ""
    with pytest.raises(nestrl.UserError, match=rf"barter\.py{place}: .*{cause}"):
        written(SOURCE.replace(old, new, 1))


@pytest.mark.parametrize(
    ("name", "cause"),
    [("barter", "File exists"), ("triage", "no built-in"), ("my family", "letters, digits")],
)
def test_new_refuses_a_name_that_is_taken_or_unusable(name, cause):
    Path("barter.py").write_text("mine")
    with pytest.raises(nestrl.UserError, match=cause):
        run(["nestrl", "tasks", "new", name])
    assert [path.read_text() for path in Path().glob("*.py")] == ["mine"]


def test_a_mistake_in_a_reward_gives_its_line():
    Path("mine.py").write_text("import math\nimport nothing_like_it\n")
    settings = nestrl.load_settings(overrides={"reward.function": "mine.py:f"})
    with pytest.raises(nestrl.UserError, match=r"mine\.py:2: ModuleNotFoundError"):
        nestrl.episode("triage", agent="recipe", settings=settings)
