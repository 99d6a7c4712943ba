"""The public suite, `compare`, and results as tables."""

import json
import random
from pathlib import Path

import pandas
import pytest

import nestrl
from nestrl.evaluation.evaluate import fingerprint_of
from nestrl.outer.curriculum import training_tasks
from nestrl.store.files import write_json
from nestrl.tasks.catalog import find_task, find_tasks
from nestrl.tasks.splits import split_problems
from nestrl.tasks.suites import suite_tasks
from tutorials import run


@pytest.mark.slow
def test_suite_v1_never_changes_and_follows_no_home_or_profile():
    """If this fails, published results no longer compare. Undo the change, or add a v2."""
    tasks = suite_tasks("v1")
    assert len({task.name for task in tasks}) == 64
    assert (
        fingerprint_of(tasks, "sealed", nestrl.load_settings("cpu"), "any")
        == "f9a96612d3ff47518fc6"
    )


def test_its_splits_are_the_same_in_every_home_and_train_refuses_them():
    task = find_task("v1/triage-narrow", nestrl.load_settings().tasks)
    assert split_problems(task, "hidden", "one home") == split_problems(task, "hidden", "another")
    for name in ("v1", "v1/calc_chain-long"):
        with pytest.raises(nestrl.UserError, match="for measuring agents only"):
            training_tasks(nestrl.load_settings(overrides={"outer.tasks": [name]}))
    with pytest.raises(nestrl.UserError, match="leave out --task"):
        nestrl.evaluate("triage", agent="recipe", suite="v1")


def task_folder():
    Path("tasks").mkdir()
    for name, family in (("b", "calc_chain"), ("a", "triage")):
        limits = "[constraints]\nmax_steps = 1\n[splits]\nhidden = 8\nsealed = 8\n"
        Path(f"tasks/{name}.toml").write_text(f'family = "{family}"\n{limits}')
    Path("tasks/notes.md").write_text("Not a task.")
    return "tasks"


def test_a_folder_stands_for_its_task_files():
    assert [t.name for t in find_tasks([task_folder()], nestrl.load_settings().tasks)] == ["a", "b"]


def test_an_evaluation_as_tables(served_home, quick):
    how = {"agent": "recipe", "episodes": 4, "settings": quick, "home": served_home}
    result = nestrl.evaluate(task_folder(), name="tables", split="sealed", **how)
    assert [(row.task, len(row.posts)) for row in result.by_task] == [("a", 2), ("b", 2)]
    assert result.version.startswith("0.") and result.precision in ("fp32", "bf16")
    rows = pandas.DataFrame(nestrl.episodes(served_home)).query("run == 'tables'")
    assert rows.groupby("task")["sealed_post"].mean().tolist() == [r.post for r in result.by_task]
    assert set(rows["config.optim.lr"]) == {3e-3} and len(set(rows["job_seed"])) == 4
    assert len(nestrl.episodes(result.run_dir)) == 4
    for row in rows.itertuples():
        scores = json.loads(Path(row.run_dir, "scores.json").read_text())
        assert (sum(scores["hidden"]) / 8, sum(scores["sealed"]) / 8) == (row.post, row.sealed_post)
    with pytest.raises(nestrl.UserError, match="exists; give another name"):
        nestrl.evaluate("tasks", name="tables", **how)
    nestrl.evaluate("tasks", name="unsealed", **how)
    with pytest.raises(nestrl.UserError, match="one was scored on the sealed split"):
        nestrl.compare("tables", "unsealed", home=served_home)
    Path("tables").mkdir()  # A folder of the user's does not hide the run.
    (same,) = nestrl.compare("tables", result.run_dir, home=served_home).differences
    assert (same.post.mean, same.post.is_clear, same.pairs) == (0, False, 4)


def saved(name, lead, **changes):
    """A result on 40 tasks that differ far more than the agents do."""
    tasks, noise = random.Random(0), random.Random(name)
    posts = [0.8 * tasks.random() + lead + noise.uniform(0, 0.05) for _ in range(40)]
    means = {"episodes": 1, "valid": 1, "reward": 0.5, "best_pre": 0.1}
    by_task = [
        {"task": f"t{n}", "family": "f", **means, "post": post, "posts": [post], "rewards": [0.5]}
        for n, post in enumerate(posts)
    ]
    by_task[0] |= {"posts": [None]} if name == "faulty" else {}
    unset = dict.fromkeys("idle_reward changed_code chose_large cost_usd reward_ci post_ci".split())
    fields = {"faults": 0, "run_dir": name, "split": "sealed", "fingerprint": "f", "seed": 0}
    fields |= {"post": sum(posts) / 40, "by_task": by_task, **means, **unset, **changes}
    write_json(Path(f"{name}.json"), {"format": 1, **fields})
    return f"{name}.json"


@pytest.mark.slow
def test_pairing_tells_a_small_lead_from_noise():
    files = saved("a", 0), saved("ahead", 0.03), saved("again", 0, seed=1), saved("faulty", 0)
    result = run(["nestrl", "compare", *files])
    ahead, again, faulty = result["differences"]
    assert 0.01 < ahead["post"]["ci"][0] < 0.03 < ahead["post"]["ci"][1] < 0.05
    assert (again["post"]["is_clear"], faulty["pairs"]) == (False, 39)
    assert result["notes"] == ["they have different job seeds: 0, 1"]
    assert Path(result["picture"]).read_bytes().startswith(b"\x89PNG")


def test_results_that_do_not_compare_are_refused():
    fewer = json.loads(Path(saved("a", 0)).read_text())["by_task"][1:]
    for other, message in (
        (saved("b", 0, fingerprint="g"), "as the splits of two homes do"),
        (saved("c", 0, fingerprint="g", by_task=fewer), "they played other tasks"),
        (saved("e", 0, by_task=[]), "it has no scores by task"),
        (saved("d", 0, fingerprint=None), "run `nestrl evaluate` again"),
        (saved("percent", 50), "percent.json: .*posts.0: input should be less than or equal to 1"),
    ):
        with pytest.raises(nestrl.UserError, match=message):
            nestrl.compare(saved("a", 0), other)
