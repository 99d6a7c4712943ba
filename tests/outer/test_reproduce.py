"""`make reproduce`, at the smallest size: a tiny agent, and real jobs."""

import asyncio
import json
from collections import Counter
from statistics import fmean
from types import SimpleNamespace

import pytest
import torch

import nestrl
from nestrl.agent_env.context import open_run
from nestrl.agent_env.saved import SavedEpisode
from nestrl.console.progress import Silent
from nestrl.outer.curriculum import training_tasks
from nestrl.store.documents import read_document
from nestrl.store.home import Home, read_manifest
from nestrl.tasks.families import family_of
from nestrl.types.records import Trace
from reported import views_in
from reproduce import search
from reproduce.__main__ import STAGES
from reproduce.distil import as_chosen
from reproduce.figures import posts_on_unseen
from reproduce.plan import Plan
from tiny_agent import save_tiny_agent

TINY = {"tasks.splits.hidden": 16, "tasks.splits.sealed": 8, "tasks.constraints.max_steps": 1}


@pytest.fixture(scope="module")
def plan(served_home, tmp_path_factory):
    """Its agent is a mender, since no tiny model can write a job. The stages do not mind."""
    folder = tmp_path_factory.mktemp("agent")
    changes = {
        "workers": 0,
        "agent.model": save_tiny_agent(folder, ["submit_job()", "I give up"]),
        "agent.role": "mender",
        "agent.max_turn_tokens": 4,
        "episode.max_turns": 1,
        "warm_start.steps": 0,
        "outer": {"steps": 1, "groups": 1, "group_size": 4, "tasks": ["generated:1000"]},
    }
    settings, real = nestrl.load_settings("writer", TINY | changes), folder / "real.toml"
    outer = 'outer = {steps = 1, groups = 2, group_size = 2, tasks = ["generated:1300"]}'
    lines = ['extends = "writer"', 'agent.role = "mender"', "episode.max_turns = 1", outer]
    lines.append("warm_start = {steps = 1, episodes_per_task = 1}")
    real.write_text("\n".join([*lines, *(f"{key} = {value}" for key, value in TINY.items())]))
    held_out = "generated:0-2", "generated:900"
    last_stage = str(real), str(real), "generated:2000", ("generated:3",)
    plan = Plan(Home(served_home), settings, range(1), *held_out, *last_stage)
    for stage in STAGES.values():
        stage(plan, Silent())
    return plan


def episodes_of(run):
    return [SavedEpisode.at(path.parent) for path in sorted(run.rglob("trajectory.jsonl"))]


def test_it_ends_with_tables_a_curve_and_a_report(plan):
    root = plan.home.root
    assert "| seed0 | warm |" in (root / "figures.md").read_text()
    assert (root / "curve.png").read_bytes().startswith(b"\x89PNG")
    assert {"seed0", "ablation"} <= views_in(root / "report.html").keys()


def test_no_stage_trains_on_a_held_out_family_or_sees_a_sealed_split(plan):
    runs = [plan.home.run(name) for name in ("seed0", "ablation", "explored")]
    episodes = [episode for run in runs for episode in episodes_of(run)]
    assert len(episodes) == 4 + 4 + 4
    assert not any(family_of(e.manifest.task).held_out or e.result.sealed for e in episodes)
    assert read_manifest(plan.home.run("explored"))["started_from"] == "seed0"
    assert training_tasks(nestrl.load_settings(Plan.last_stage))


def test_the_last_stage_mixes_tasks_that_name_their_students_with_others(plan):
    tasks = [episode.manifest.task for episode in episodes_of(plan.home.run("explored"))]
    assert sorted(task.students is None for task in tasks) == [False, False, True, True]
    assert len(plan.episodes("finished-on-real")) == 1


def test_distilling_repeats_each_fork_by_its_chance_and_keeps_the_rest():
    def trace(*tokens):
        return Trace(list(tokens), [len(tokens) - 1])

    def logprobs(adapter, forks, temperature):
        return torch.tensor([{2: 0.4, 3: 0.1, 4: 0.001}[f.trace.tokens[-1]] for f in forks]).log()

    batch = [trace(7, 9), *(trace(7, 8, value) for value in (2, 3, 4))]
    kept = as_chosen(batch, SimpleNamespace(logprobs=logprobs), None)
    assert Counter(example.trace.tokens[-1] for example in kept) == {9: 1, 2: 8, 3: 2}


def test_the_agents_are_compared_pair_by_pair_on_the_sealed_split(plan):
    names = ("warm", "seed0", "recipe", "inferrer", "small", "large")
    played = {name: plan.episodes(f"{name}-on-unseen") for name in names}
    met = {tuple((e.result.task, e.manifest.seeds["job"]) for e in own) for own in played.values()}
    assert len(met) == 1
    posts, sealed = posts_on_unseen(plan), [e.result.sealed for e in played["warm"]]
    assert posts["warm"] == [one.best_pre if one.post is None else one.post for one in sealed]
    for small, large, judged in zip(played["small"], played["large"], posts["judged"], strict=True):
        higher = small if small.result.pre > large.result.pre else large
        assert judged == higher.result.sealed.post


def test_the_ablation_has_no_baselines_and_no_uplift(plan):
    trained = [e for e in episodes_of(plan.home.run("ablation")) if e.result.post is not None]
    assert trained
    assert all(e.result.quality == pytest.approx(0.01 + 0.99 * e.result.post) for e in trained)
    assert not any(e.manifest.task.constraints.shows_baselines for e in trained)


def test_a_second_time_only_what_is_missing_runs(plan):
    lost = plan.home.run("seed0-on-unseen") / "result.json"
    before, figures = lost.read_text(), (plan.home.root / "figures.md").read_text()
    others = {p: p.stat().st_mtime_ns for p in plan.home.root.glob("*-on-*/result.json")}
    lost.unlink()
    for stage in STAGES.values():
        stage(plan, Silent())
    assert [path for path, time in others.items() if path.stat().st_mtime_ns != time] == [lost]
    assert read_document(lost)["post"] == pytest.approx(json.loads(before)["post"])
    assert (plan.home.root / "figures.md").read_text() == figures


def test_an_edited_report_is_kept_and_written_again(plan):
    (report := plan.home.root / "report.html").write_text("my notes")
    STAGES["figures"](plan, Silent())
    assert "seed0" in views_in(report)
    assert [path.read_text() for path in plan.home.root.glob("report-*.html")] == ["my notes"]


def test_the_search_spends_as_many_jobs_as_the_agent():
    assert sum(count * each for count, each in search.round_sizes(54 * 40)) == 54 * 40


def test_the_search_keeps_the_config_with_the_best_hidden_score(served_home, quick):
    settings, scores = nestrl.load_settings(quick, TINY), {}

    def note(job, result):
        assert list(job.splits) == ["hidden"] and job.task.family != "triage"
        scores.setdefault(job.stages[0].config.optim.lr, []).append(result.scores["hidden"])

    with open_run(Home(served_home), settings, "search", Silent()) as ctx:
        ctx.jobs.on_result = note
        best = asyncio.run(search.best_config(ctx, training_tasks(settings)[:2], 30))
    means = {lr: fmean(own) for lr, own in scores.items()}
    assert [len(own) for own in scores.values()] == [5, 5]
    assert means[best["optim"]["lr"]] == max(means.values()) > min(means.values())
