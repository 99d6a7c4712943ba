"""A researcher's own agent, advantage, loss, sampler, instructions and scaffold."""

import functools
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import nestrl
from nestrl.engine.objective import token_losses
from nestrl.engine.own_loss import own_loss
from nestrl.store.files import read_lines
from nestrl.store.user_module import find_function
from nestrl.tasks.catalog import find_task
from nestrl.types.training import Loss
from tiny_agent import tiny_agent
from tutorials import ROOT, commands, run

SMALL = {"tasks.splits": {"dev": 4, "hidden": 8}, "tasks.constraints.max_steps": 2}


@pytest.fixture
def small(served_home, quick):
    def arguments(**more):
        return {"settings": nestrl.load_settings(quick, SMALL | more), "home": served_home}

    return arguments


def written(source):
    Path("mine.py").write_text(source)
    return "mine.py:f"


def test_a_callable_agent_reads_your_instructions_and_scaffold(small):
    heard = []

    async def act(messages, tools):
        heard[:] = [message["content"] for message in messages if message["role"] == "tool"]
        reads = [
            {"name": "read_file", "arguments": {"path": p}} for p in ("INSTRUCTIONS.md", "a.py")
        ]
        assert "submit_job" in [tool["function"]["name"] for tool in tools]
        return {"content": "Hm.", "tool_calls": [] if heard else [{"function": f} for f in reads]}

    Path("own").mkdir()
    Path("own/a.py").write_text("mine = 1\n")
    Path("rules.md").write_text("Be {bold}.\n{default}")
    own = small(episode={"scaffold": "own", "instructions": "rules.md"})
    result = nestrl.episode("triage", agent=act, **own)
    assert heard[0].startswith("Be {bold}.\n") and "rubric.py" in heard[0]
    assert (heard[1], result.outcome) == ("mine = 1\n", "no_submission")
    assert (result.run_dir / "workspace/values.py").is_file()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(m, t):\n    return 1 / 0\n", "mine.py:2: ZeroDivisionError"),
        ("async def f(m, t):\n    pass\n    exit(3)\n", "mine.py:3: SystemExit"),
        ("import time\ndef f(m, t):\n    time.sleep(5)\n", "mine.py:3: f was still here"),
        (
            "import asyncio\nasync def f(m, t):\n    await asyncio.sleep(5)\n",
            "mine.py:3: f was still",
        ),
        ("\ndef f(m, t):\n    return 'submit'\n", "mine.py:2: f returned 'submit'; return {"),
        ("def f(m, t):\n    return {'tool_calls': ['submit_job']}\n", "mine.py:1: f returned"),
        ("def f(m):\n    pass\n", "mine.py: TypeError"),
        ("def f(m, t):\n    return {'content': [{'type': 'tool_use'}]}\n", "mine.py:1: f returned"),
        ("def f(m, t):\n    return {'content': '', 'toolcalls': [1]}\n", "mine.py:1: f returned"),
        (
            "def f(m, t):\n    return {'tool_calls': [{'function': {'name': 'a', 'b': f}}]}\n",
            "mine.py:1: f returned",
        ),
        (
            "import asyncio\nasync def f(m, t):\n    raise asyncio.CancelledError\n",
            "mine.py:3: CancelledError",
        ),
    ],
)
def test_a_broken_agent_ends_with_its_line_and_is_never_scored(source, message, small, request):
    arguments, name = small(method_seconds=0.3), f"broken-{request.node.callspec.indices['source']}"
    with pytest.raises(nestrl.UserError, match=re.escape(message)):
        nestrl.evaluate("triage", agent=written(source), name=name, episodes=2, **arguments)
    assert list((arguments["home"] / name).rglob("result.json")) == []


def test_a_plain_agent_may_use_a_loop_a_database_its_neighbours_and_stdout(served_home):
    Path("own").mkdir()
    Path("own/neighbour.py").write_text("async def said():\n    print('hi')\n    return 'Hm.'\n")
    Path("own/a.py").write_text(
        "import asyncio, sqlite3, neighbour\n"
        "notes = sqlite3.connect(':memory:')\n"
        "def act(messages, tools):\n"
        "    notes.execute('select 1')\n"
        "    return {'content': asyncio.run(neighbour.said())}\n"
    )
    words = ["nestrl", "episode", "--task", "triage", "--agent", "own/a.py:act"]
    assert run(words, "--home", served_home, "--set", "workers=0")["outcome"] == "no_submission"


def test_a_hang_in_a_thread_does_not_keep_the_command_alive(served_home):
    source = (
        "import asyncio, time\nasync def f(m, t):\n    await asyncio.to_thread(time.sleep, 999)"
    )
    command = [sys.executable, "-m", "nestrl", "episode", "--task=triage", f"--home={served_home}"]
    command += ["--agent", written(source), "--set=workers=0", "--set=method_seconds=0.3"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 2
    assert done.stderr.splitlines()[-1].startswith("nestrl: mine.py:3: f was still here")


def test_a_partial_or_an_object_is_blamed_by_its_file(small):
    class Agent:
        async def __call__(self, messages, tools):
            raise ValueError("no")

    for agent in Agent(), functools.partial(lambda n, messages, tools: n, 5):
        with pytest.raises(nestrl.UserError, match=r"test_own_methods\.py:\d+: "):
            nestrl.episode("triage", agent=agent, **small())


LOSS = "def f(logprobs, old, advantages):\n    return {}\n"


def test_your_loss_has_the_gradient_that_you_wrote():
    mine = own_loss(
        find_function("", written(LOSS.format("-advantages * (logprobs - old).exp()"))), 9
    )
    logprobs, old, advantages = torch.randn(3, 7)
    built_in = token_losses(
        logprobs.requires_grad_(), old, advantages, Loss(type="importance_sampling", kl_tau=0)
    )
    ours, theirs = (
        torch.autograd.grad(x.sum(), logprobs) for x in (mine(logprobs, old, advantages), built_in)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("returned", ["logprobs.sum()", "advantages", "(0 * logprobs).sqrt()", "0"])
def test_a_loss_that_is_nonsense_is_refused_before_any_job(returned, small):
    with pytest.raises(nestrl.UserError, match=r"mine\.py:1: f returned .*finite loss for each"):
        nestrl.episode(
            "triage", agent="recipe", **small(inner={"loss": written(LOSS.format(returned))})
        )


def test_the_students_loss_is_used_and_an_edit_makes_another_job(small):
    def moved(returned):
        own = small(inner={"loss": written(LOSS.format(returned))})
        adapter = nestrl.episode("calc_chain", agent="recipe", **own).run_dir / "adapter"
        tensors = load_file(adapter / "adapter_model.safetensors")
        return any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name)

    assert (moved("0 * logprobs"), moved("-advantages * logprobs")) == (False, True)


def test_a_students_loss_that_fails_later_is_a_fault(small):
    own = small(inner={"loss": written(LOSS.format("logprobs.view(3)"))})
    result = nestrl.episode("calc_chain", agent="recipe", **own)
    assert (result.outcome, result.reward, "mine.py:2" in result.cause) == ("fault", None, True)


METHODS = """
def advantage(episodes):
    return [1.0, None, *[-1.0] * (len(episodes) - 2)]

def loss(logprobs, old, advantages):
    assert set(advantages.tolist()) <= {1.0, -1.0} or len(logprobs) == 3
    return 0 * logprobs

def sample(tasks, episodes, rng):
    return tasks[len(episodes) > 0]
"""


def test_the_outer_loop_takes_your_advantage_loss_and_sampler(small, tmp_path, no_curve):
    def train(steps):
        outer = {"steps": steps, "groups": 1, "group_size": 3, "max_staleness": 0}
        outer |= {"algo": {"type": "m.py:advantage"}, "loss": {"type": "m.py:loss"}}
        outer |= {"sampler": "m.py:sample", "tasks": ["calc_chain", "room_booking"]}
        return nestrl.train("own-methods", **small(**agent, outer=outer))

    agent = tiny_agent(tmp_path / "agent", find_task("calc_chain", small()["settings"].tasks))
    agent["agent.max_context_tokens"] += 100
    Path("m.py").write_text(METHODS)
    train(1)
    result = train(2)
    played = nestrl.episodes(result.run_dir)
    assert [row["task"] for row in played] == ["calc_chain"] * 3 + ["room_booking"] * 3
    assert [step["groups_with_signal"] for step in read_lines(result.run_dir / "steps.jsonl")] == [
        1,
        1,
    ]
    tensors = load_file(result.checkpoint / "adapter_model.safetensors")
    assert not any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name)
    Path("m.py").write_text(f"{METHODS}\n# Edited.\n")
    with pytest.raises(nestrl.UserError, match=r"the file of outer\.algo\.type has changed"):
        train(3)


def test_the_research_tutorial(served_home, tmp_path, monkeypatch, no_curve, capsys):
    """Its own files and commands, on two of the suite's tasks and with a tiny local agent."""
    page = (ROOT / "docs/start/tutorial-research.md").read_text()
    agent, ranks, table = re.findall(r"```python\n(.*?)```", page, re.S)
    for name, text in ("agent.py", agent), ("ranks.py", ranks), ("table.py", table):
        Path(name).write_text(text.replace('"runs"', repr(str(served_home))))
    tasks = [
        find_task(f"v1/{n}", nestrl.load_settings().tasks)
        for n in ("generated-400", "triage-small")
    ]
    monkeypatch.setattr("nestrl.api.research.suite_tasks", lambda name: tasks)
    tiny = tiny_agent(tmp_path / "agent", find_task("calc_chain", nestrl.load_settings().tasks))
    flags = [
        word
        for key, value in (tiny | {"workers": 0}).items()
        for word in ("--set", f"{key}={value}")
    ]
    shrunk = {"evaluate": [*flags, "--episodes", 1], "compare": []}
    shrunk["train"] = [*flags, "--steps", 1, "--groups", 1, "--group-size", 2]
    _, mine, compared, *_, last = (
        run(words, "--home", served_home, *shrunk[words[1]])
        for words in commands("tutorial-research.md")
    )
    assert (mine["valid"], mine["suite"], compared["differences"][0]["pairs"]) == (1, "v1", 2)
    assert last["differences"][0]["run"] == "ranked-v1"
    runpy.run_path("table.py")
    assert "mine" in capsys.readouterr().out
