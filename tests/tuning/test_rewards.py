"""Tuning with no labels, by a reward function in TRL's form or by a judge."""

import itertools
import json
from pathlib import Path

import pytest

import nestrl
from call_logs import said, save_student, write_lines
from chat_server import ChatServer, error_reply, text_reply, tool_reply
from csv_files import write_rows
from nestrl.store.files import read_lines

RUBRIC = """
def reward(prompts, completions, letter, points, **kwargs):
    assert len(prompts) == len(completions) == len(letter)
    return [n * (wanted in reply) for reply, wanted, n in zip(completions, letter, points)]
"""


@pytest.fixture(scope="module")
def asked(tmp_path_factory, served_home, quick):
    plan = {"steps": 30, "lr": 0.02, "max_tokens": 2, "group_size": 16, "groups": 2}
    return {
        "student": save_student(tmp_path_factory.mktemp("student")),
        "settings": nestrl.load_settings(quick, {"tune.reward": plan}),
        "home": served_home,
    }


@pytest.fixture
def prompts():
    rows = [(f"say something about {n}", "y", 3) for n in range(60)]
    return write_rows("prompts.csv", rows, ("prompt", "letter", "points"))


def test_a_rubric_trains_on_prompts_alone(prompts, asked):
    Path("mine.py").write_text(RUBRIC)
    result = nestrl.tune(prompts, rubric="mine.py:reward", **asked)
    assert (result.outcome, result.whole, result.majority) == ("trained", None, None)
    assert result.post > 2 > 1 > result.pre
    assert result.post_ci[0] <= result.post <= result.post_ci[1]
    (one,) = nestrl.predict(result.run_dir, "say something about 99", home=asked["home"])
    assert "y" in one.prediction


def test_a_rubric_gets_chats_as_lists_of_messages(asked):
    Path("mine.py").write_text(
        "def reward(prompts, completions):\n"
        "    assert {reply['role'] for (reply,) in completions} == {'assistant'}\n"
        "    return [len(prompt) for prompt in prompts]\n"
    )
    chats = ({"prompt": [said("system", "Be brief."), said("user", f"q{n}")]} for n in range(20))
    settings = nestrl.load_settings(asked["settings"], {"tune.reward.steps": 1})
    file = write_lines("a.jsonl", chats)
    assert nestrl.tune(file, rubric="mine.py:reward", **asked | {"settings": settings}).post == 2


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1.0", "returned 1.0; return a number for each completion"),
        ("return ['good' for _ in completions]", "return a number for each"),
        ("return [1 / len(reply) for reply in completions]", r"mine\.py:2: ZeroDivisionError"),
    ],
)
def test_a_broken_rubric_is_refused_before_training(body, message, prompts, asked):
    Path("mine.py").write_text(f"def reward(completions, **kwargs):\n    {body}\n")
    for dry_run in (True, False):
        with pytest.raises(nestrl.UserError, match=message):
            nestrl.tune(prompts, rubric="mine.py:reward", dry_run=dry_run, **asked)


def test_a_rubric_gets_a_column_that_few_rows_have(asked):
    Path("mine.py").write_text("def reward(completions, rare):\n    return [0] * len(rare)\n")
    rows = [*({"prompt": f"q{n}"} for n in range(200)), {"prompt": "q", "rare": 1}]
    result = nestrl.tune(
        write_lines("a.jsonl", rows), rubric="mine.py:reward", dry_run=True, **asked
    )
    assert result.rows == 201


def grading(cost):
    def step(request):
        shown = json.loads(request["messages"][-1]["content"])
        grades = [10 * ("y" in text) for name, text in shown.items() if name != "conversation"]
        return tool_reply(("grade", {"grades": grades}), cost=cost)

    return itertools.repeat(step)


def test_a_judge_needs_consent_and_then_trains(prompts, asked):
    with ChatServer(itertools.chain([text_reply("No.")], grading(0.001))) as server:
        judged = {"judge": "m", "base_url": server.url, **asked}
        with pytest.raises(nestrl.UserError, match=r"sent to m at 127\.0\.0\.1.*--yes"):
            nestrl.tune(prompts, **judged)
        assert server.requests == []
        result = nestrl.tune(prompts, agree=True, **judged)
    assert result.post > 0.7 > 0.3 > result.pre
    assert result.cost_usd == pytest.approx(0.001 * (len(server.requests) - 1))
    made = nestrl.export(result.run_dir, home=asked["home"])
    assert (made.same_answers, made.score) == (result.splits["sealed"], None)


def test_a_judge_keeps_enough_of_the_cap_to_score_the_student(prompts, asked):
    settings = nestrl.load_settings(
        asked["settings"], {"budget_usd": 0.5, "tune.max_sealed_rows": 4}
    )
    with ChatServer(grading(0.01)) as server:
        judged = asked | {"judge": "m", "base_url": server.url, "settings": settings}
        result = nestrl.tune(prompts, agree=True, **judged)
    assert (result.outcome, len(read_lines(result.run_dir / "predictions.jsonl"))) == ("trained", 4)
    assert 0.35 <= result.cost_usd <= 0.5
    assert "the judge's cap ended the training early; raise --budget-usd" in result.notes


def test_a_judge_that_refuses_the_key_ends_the_tune(prompts, asked):
    with (
        ChatServer(itertools.repeat(error_reply(401))) as server,
        pytest.raises(nestrl.UserError, match="answered 401"),
    ):
        nestrl.tune(prompts, judge="m", base_url=server.url, agree=True, **asked)
