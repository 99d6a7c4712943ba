"""The limits in docs/reference/settings.md that no other test reaches, and what fuzzing found."""

import io
import json
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from nestrl.agent_env import scaffolds, workspace
from nestrl.compute.remote import wire
from nestrl.compute.remote.machine import RemoteMachine
from nestrl.inner.demonstrations import Demonstrations
from nestrl.inner.prime_rl.outputs import Outputs
from nestrl.jobs.probe import probe, read_config
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.sandbox.student_code import run_code
from nestrl.store.documents import read_document
from nestrl.store.keys import require_key
from nestrl.store.profiles import load_settings, parse_assignments
from nestrl.tasks.catalog import find_task
from nestrl.tasks.families import find_family
from nestrl.tasks.family import FamilyEnvironment
from nestrl.tasks.user.tools import UserTools
from nestrl.tuning.data.examples import read_examples
from nestrl.tuning.data.files import write_table
from nestrl.tuning.dataset import read_dataset
from nestrl.tuning.request import Request
from nestrl.tuning.solutions.written import read_written
from nestrl.types.errors import Fault, JobError, UserError
from nestrl.types.job import Job
from nestrl.types.records import Problem, ToolSpec
from nestrl.types.task import CallLimits, Constraints

SETTINGS = load_settings()
TASK = find_task("calc_chain", SETTINGS.tasks)


def document(text):
    Path("given.toml").write_text(text)
    return read_document(Path("given.toml"))


def lists(depth):
    return "[" * depth + "]" * depth


@pytest.mark.parametrize(
    "nested",
    [
        lambda depth: f"a = {lists(depth - 1)}",
        lambda depth: f'{{"a": {lists(depth - 1)}}}',
        lambda depth: "a." * (depth - 1) + "a = 1",
        lambda depth: "[" + "'a' . " * (depth - 2) + "a]",
    ],
    ids=["toml", "json", "key", "table"],
)
def test_a_document_nests_fifty_levels(nested):
    assert "a" in document(nested(50))
    for depth in (51, 100_000):
        with pytest.raises(UserError, match=r"given\.toml: .*the limit is 50 levels"):
            document(nested(depth))


def test_settings_and_job_configs_nest_no_deeper():
    with pytest.raises(UserError, match="50 levels"):
        load_settings(overrides=parse_assignments(["seed" + ".a" * 2000 + "=1"]))
    with pytest.raises(JobError, match=r"config\.toml: .*50 levels"):
        read_config("steps = " + "[\n" * 60 + "]\n" * 60, Constraints())


def test_what_could_not_be_stored_is_refused_when_it_is_read():
    with pytest.raises(UserError, match="is no character"):
        document('{"family": "\\ud800"}')
    with pytest.raises(UserError, match="is no character"):
        parse_assignments(["students.small=\udcff"])
    with pytest.raises(UserError, match="thousands of digits"):
        document("seed = 0x" + "f" * 4000)


def test_an_env_file_as_large_as_allowed_is_read_and_a_larger_one_is_not():
    Path(".env").write_text("A=b" + " " * 999_000 + "c\nRUNPOD_API_KEY=key")
    assert require_key("RUNPOD_API_KEY").get_secret_value() == "key"
    Path(".env").write_text("#" * 1_000_001)
    with pytest.raises(UserError, match="1,000,000 bytes"):
        require_key("RUNPOD_API_KEY")


@pytest.mark.parametrize(
    ("base", "message"), [("mine.toml", "over 8 files deep"), ("x" * 300, "no profile")]
)
def test_a_profile_must_end_at_a_built_in_one(base, message):
    Path("mine.toml").write_text(f'extends = "{base}"')
    with pytest.raises(UserError, match=message):
        load_settings("mine.toml")


@pytest.mark.parametrize(
    ("full", "path", "content", "message"),
    [
        ({"a": "x" * 1_000_000}, "a", "x" * 1_000_001, "1,000,000 characters"),
        (dict.fromkeys("abcd", "x" * 1_000_000), "e", "x", "4,000,000 characters"),
        (dict.fromkeys(map(str, range(64)), ""), "e", "", "64 files"),
        ({"a/b/c/d": ""}, "a/b/c/e/f", "", "plain path"),
    ],
    ids=["file", "total", "files", "folders"],
)
def test_a_workspace_fills_to_its_limit_and_no_further(full, path, content, message):
    files = workspace.Workspace({})
    for name, text in full.items():
        files.write(name, text)
    with pytest.raises(workspace.Refused, match=message):
        files.write(path, content)
    assert files.files == full


def test_a_prompt_has_two_thousand_characters():
    data = "def problems(rng):\n    return [dict(prompt='x' * n, answer='y') for n in (2000, 2001)]"
    with pytest.raises(JobError, match="problem 1: prompt: over 2000 characters"):
        probe(scaffolds.starter(TASK) | {"data.py": data}, TASK, SETTINGS.sandbox, 0)


def test_a_problem_to_imitate_has_a_limit_of_tokens():
    family = find_family("calc_chain")
    long = Problem(prompt="?", answer="1", solution=[["calc", "1 + 1"]] * 2000)
    prompt_format = PromptFormat.of(family, 1, "nano-small")
    env = FamilyEnvironment(family)
    run = SimpleNamespace(problems=[long], family=family, env=env, prompt_format=prompt_format)
    shown = Demonstrations(run)
    with pytest.raises(JobError, match="over 8,192 tokens"):
        shown.traces([0])


def test_a_students_code_is_asked_a_hundred_things():
    assert set(run_code("", ["1"] * 101)) == {"error: over 100 expressions in one run"}


def test_an_outside_familys_options_are_short():
    with pytest.raises(UserError, match="options: over 20,000 characters"):
        find_family("reasoning_gym:gcd", options={"a": "x" * 20_000})


@pytest.mark.parametrize(
    ("answers", "message"),
    [(["a", "x" * 2001], "over 2,000 characters"), (range(1001), "over 1,000 labels")],
)
def test_answers_are_short_and_labels_few(answers, message):
    write_table(Path("a.csv"), ["text", "label"], [[f"row {n}", a] for n, a in enumerate(answers)])
    with pytest.raises(UserError, match=message):
        read_dataset(Request(Path("a.csv"), ["text"], "label", scorer="label"), SETTINGS)


def test_a_tools_file_has_thirty_two_tools():
    Path("many.py").write_text("".join(f"def tool{n}(): ...\n" for n in range(33)))
    tools = UserTools(Path("many.py").resolve(), CallLimits())
    with closing(tools), pytest.raises(UserError, match="33 public functions; define 1 to 32"):
        tools.describe()


@pytest.mark.parametrize(
    ("calls", "message"),
    [("plan(a)\n" * 15, "over 14 calls"), ("[" * 5000, "no call"), (")" * 900_000, "no call")],
    ids=["many", "deep", "long"],
)
def test_written_calls_are_few(calls, message):
    write_table(Path("a.csv"), ["text", "label", "calls"], [["a", "x", calls], ["b", "y", ""]])
    like = read_examples(Path("a.csv"), ["text"], "label", max_characters=99)
    with pytest.raises(UserError, match=message):
        read_written(Path("a.csv"), like, [ToolSpec("plan", "", ("id",))], 99)


TRAINED = {"adapter": "a", "curve": [], "work": 1}


@pytest.mark.parametrize(
    ("reply", "message"),
    [
        ({"result": "x" * 1000}, "over the limit of 1,000 bytes"),
        ({"result": "x"}, "malformed"),
        ({"step": {"step": 1}}, "malformed.*reward"),
        ({"result": {"trained": TRAINED | {"notes": ["\ud800"]}, "files": {}}}, "no character"),
        ({"result": {"trained": TRAINED, "files": {"a": "e30"}}}, "sent a damaged"),
        ({"result": {"trained": TRAINED, "files": {"a" * 300: ""}}}, "a file named"),
    ],
)
def test_a_remote_machines_bad_message_is_a_fault_that_leaves_nothing(monkeypatch, reply, message):
    monkeypatch.setattr(wire, "MAX_LINE_BYTES", 1000)
    machine = RemoteMachine(wire.Wire(io.BytesIO(json.dumps(reply).encode() + b"\n"), io.BytesIO()))
    job = Job(task=TASK, model="nano-small", splits={})
    with pytest.raises(Fault, match=message):
        machine.train(job, Path("adapter"), print)
    assert not Path("adapter").exists()


def prime_rl_batches(*metrics):
    Path("metrics.jsonl").write_text("\n".join(map(json.dumps, metrics)))
    outputs = Outputs(Path())
    outputs.refresh()
    return outputs.batches


def test_a_metric_of_another_shape_names_prime_rls_file_and_field():
    with pytest.raises(Fault, match=r"metrics\.jsonl: step: .*see that prime-rl is v"):
        prime_rl_batches(7, {"step": "last", "progress/tokens": 1})


def test_a_rubric_cannot_make_a_fault_by_overflowing_prime_rls_mean():
    means = {"reward/mean": 1.7e308, "has_error/mean": 0.25}
    means = {f"train/agg/all/agent/{name}": value for name, value in means.items()}
    (batch,) = prime_rl_batches({"step": 1, "progress/tokens": 9, **means})
    assert (batch.point.reward, batch.tokens) == (None, 9)
