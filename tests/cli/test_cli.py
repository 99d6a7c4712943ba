"""The command line, as a user runs it."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import nestrl
from command_line import run, run_apart
from nestrl.jobs.queue import Queue
from nestrl.store.models import model_folder
from nestrl.tasks.catalog import find_task
from nestrl.types.job import Job

RECIPE = ["episode", "--task", "triage", "--agent", "recipe"]


@pytest.mark.slow
def test_an_episode_starts_its_own_workers_and_prints_one_object(tmp_path):
    done = run_apart(*RECIPE, "--json", "--set", "reward.speed=0")
    result = json.loads(done.stdout)
    assert (done.returncode, result["outcome"]) == (0, "trained")
    assert result["reward"] == pytest.approx(0.35 + 0.6 * result["quality"])
    assert {"run_dir", "attempts", "speed", "pre", "post", "best_pre", "cost_usd"} <= result.keys()
    assert not list((tmp_path / "runs" / "queue").glob("[qr]*/*"))

    again = run("job", f"{result['run_dir']}/workspace", "--task", "triage")
    assert f"-> {result['post']:.2f}" in again.stdout
    assert all(word in again.stdout for word in ("validation", "quality", "speed", "tokens", "$"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["episode", "--task", "nope", "--agent", "recipe"], "no task 'nope'"),
        (["episode", "--task", "triage", "--model", "a/b"], "OPENROUTER_API_KEY is not set"),
        (["episode", "--task", "triage"], "--agent"),
        (["episode", "--task", "triage", "--agent", "nobody"], "no run or adapter 'nobody'"),
        (["episode"], "--task"),
        ([*RECIPE, "--sede", "1"], "--seed"),
        ([*RECIPE, "--set", "reward.sped=0"], "did you mean speed"),
        ([*RECIPE, "--set", "reward"], "KEY=VALUE"),
        ([*RECIPE, "--set", "recipe.student=lrage"], "'small' or 'large'"),
        ([*RECIPE, "--set", "profile=cpu"], "--profile"),
        ([*RECIPE, "--set", "students.large=not a model"], "no model"),
        ([*RECIPE, "--profile", "huge"], "no profile 'huge'"),
        ([*RECIPE, "--reward", "nope.py:f"], "no such Python file"),
        (["job", "nowhere", "--task", "triage"], "no config.toml"),
        (["train", "--name", "../up"], "--name"),
        (["train", "--name", "a", "--steps", "0"], "outer.steps"),
        (["train", "--name", "a", "--hold-out", "nope"], "no family 'nope'"),
        (["train", "--name", "a", "--from", "nope"], "no run or adapter"),
        (["tasks", "show"], "show TASK"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_bad_input_gets_one_line_and_exit_2(words, message):
    done = run(*words)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


@pytest.mark.slow
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_workers_end_with_their_command(stop, tmp_path):
    slow = ["--set", "tasks.constraints={max_steps=9999, allowance=1e15}"]
    command = subprocess.Popen([sys.executable, "-m", "nestrl", *RECIPE, *slow])
    queue = tmp_path / "runs" / "queue"

    def wait_until(condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.1)

    try:
        wait_until(lambda: list(queue.glob("done/*.json")) and running(queue))
    finally:
        command.send_signal(stop)
        command.wait()
    wait_until(lambda: not running(queue))
    assert bool(list(queue.glob("queued/*.json"))) == (stop == signal.SIGKILL)


def running(queue):
    return list(queue.glob("running/[!.]*.json"))


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "nestrl", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported and not {"torch", "pydantic"} & imported


def test_a_shown_task_is_a_valid_task_file(tmp_path):
    (tmp_path / "t.json").write_text(run("tasks", "show", "triage-brief", "--json").stdout)
    tasks = nestrl.load_settings().tasks
    assert find_task("t.json", tasks) == find_task("triage-brief", tasks)


@pytest.mark.slow
def test_an_ascii_terminal_shows_any_task(tmp_path):
    (tmp_path / "t.toml").write_text('family = "triage"\ndescription = "café"', encoding="utf-8")
    done = run_apart("tasks", "show", "t.toml", env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (done.returncode, done.stderr) == (0, "") and "caf\\xe9" in done.stdout


def test_a_dry_run_shows_the_plan_and_starts_nothing(tmp_path):
    plan = json.loads(run("train", "--name", "a", "--smoke", "--dry-run", "--json").stdout)
    assert plan["episodes"] == 8
    assert not (tmp_path / "runs" / "a").exists()


@pytest.mark.slow
def test_a_worker_drains_the_queue(tmp_path):
    task = find_task("triage", nestrl.load_settings().tasks)
    job = Job(task=task, model="nano-small", splits={"hidden": "key"})
    Queue(tmp_path / "runs" / "queue").submit(job)
    assert json.loads(run("worker", "--once", "--json").stdout)["jobs"] == {job.id: "done"}


def test_the_public_api():
    functions = {name for name in nestrl.__all__ if name.islower()}
    assert functions == {
        "baselines",
        "compare",
        "episode",
        "episodes",
        "evaluate",
        "export",
        "job",
        "load_settings",
        "noise",
        "predict",
        "replay",
        "run_code",
        "train",
        "tune",
        "write_report",
    }
    assert all(callable(getattr(nestrl, name)) for name in nestrl.__all__)


def test_ctrl_c_during_start_up_prints_no_traceback(tmp_path):
    # `python -m` puts the current folder first, so this stands in for a slow import.
    (tmp_path / "typer.py").write_text("import signal\nsignal.raise_signal(signal.SIGINT)\n")
    done = run_apart("tasks")
    assert (done.returncode, done.stderr) == (130, "")


@pytest.mark.slow
def test_a_read_only_home_names_the_cure(tmp_path):
    (tmp_path / "runs").mkdir(0o555)
    # Root may write anywhere, unless it gives that right up.
    as_user = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)
    command = [*as_user, sys.executable, "-m", "nestrl", *RECIPE]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "read-only; give --home" in done.stderr


@pytest.mark.parametrize(
    "command",
    [
        "tune rows.csv --student odd --dry-run",
        "tune rows.csv --student odd",
        "train --name a --set students.small=odd --set agent.model=nano-small --dry-run",
        "episode --task triage-small --agent recipe --set students.small=odd",
    ],
)
@pytest.mark.parametrize(
    ("file", "text", "cause"),
    [
        ("config.json", '{"model_type": "t5"}', "is an encoder-decoder"),
        ("config.json", '{"model_type": "roberta"}', "is an encoder, which"),
        ("adapter_config.json", "{}", "is a PEFT adapter"),
    ],
    ids=["encoder-decoder", "encoder", "adapter"],
)
def test_a_model_that_is_no_student_gets_exit_2_before_any_job(command, file, text, cause):
    shutil.copytree(model_folder("nano-small"), "odd")
    Path("odd", file).write_text(text)
    rows = (f"Where is parcel number {n} now,{'ab'[n % 2]}\n" for n in range(40))
    Path("rows.csv").write_text("text,label\n" + "".join(rows))
    done = run(*command.split())
    assert done.returncode == 2 and cause in done.stderr
    assert not list(Path().glob("runs/queue/*/*.json"))
