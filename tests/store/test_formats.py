"""Every later release must open what format 1 stored, and say so plainly if it cannot."""

import json
import re
import shutil
from pathlib import Path

import pytest

import nestrl
from nestrl.agent_env.reward import with_reward
from nestrl.agent_env.saved import SavedEpisode
from nestrl.compute.runpod.accounts import read_records
from nestrl.compute.runpod.ladder import measured_rungs
from nestrl.engine.learner import Learner
from nestrl.engine.lora import Adapter
from nestrl.engine.model import load_model
from nestrl.inner.job_folder import read_job
from nestrl.jobs.queue import Lease, Queue
from nestrl.outer import checkpoints
from nestrl.outer.flight import read_flight
from nestrl.scoring.baselines import frozen_score
from nestrl.serving.source import find_source
from nestrl.store.formats import read_record
from nestrl.store.home import read_manifest
from nestrl.store.ledger import Ledger, read_costs
from nestrl.store.models import SHIPPED
from nestrl.store.profiles import load_settings, with_profile
from nestrl.tasks.catalog import find_task
from nestrl.tasks.rows import read_rows
from nestrl.tasks.user.tools import UserTools
from nestrl.types.results import Evaluation, Noise
from nestrl.types.settings import TaskSettings
from nestrl.types.task import CallLimits, Task
from nestrl.types.tuning import TuneResult
from stored_formats import FORMAT_1, QUEUED, RUNNING, TRAINED, copy_of_home

EPISODE, TRAIN, LEASE = Path("home/episode"), Path("home/train"), Lease(RUNNING, "worker")
BASELINE = "5e7fe21d4448c63d1861"


@pytest.fixture
def home():
    home = copy_of_home()
    # An export holds its base model too, which the fixture leaves out for its size.
    shutil.copytree(SHIPPED / "nano-small", "export/base")
    return home


def record(path, model):
    return read_record(Path(path), model, "restore it")


def cached_call(home):
    tools = UserTools(Path("no such file.py"), CallLimits(), Path("calls.jsonl"))
    return tools.call("job_status", ["R111"])


# A file, what reads it, and a value that must come out.
READERS = [
    ("home/costs.jsonl", lambda home: Ledger(home.ledger, "episode").spent_usd, 0.03),
    ("home/.calls/a290e2b7c9641a31.json", lambda home: read_costs(home.ledger)[-1]["usd"], 0.5),
    (f"home/baselines/{BASELINE}.json", lambda home: frozen_score(home, BASELINE), 0.375),
    ("home/ladder.json", lambda home: measured_rungs(home)[0].usd_per_job, 0.25),
    (f"home/queue/running/{RUNNING}.json", lambda home: Queue(home.queue).read(LEASE).seed, 1),
    ("home/episode/manifest.json", lambda _: SavedEpisode.at(EPISODE).settings.workers, 0),
    ("home/episode/result.json", lambda _: SavedEpisode.at(EPISODE).result.reward, 0.40625),
    (
        "home/episode/trajectory.jsonl",
        lambda _: SavedEpisode.at(EPISODE).conversation()[2].calls[-1].name,
        "run_experiment",
    ),
    ("home/episode/job.json", lambda _: len(read_job(EPISODE).problems), 4),
    (
        "home/evaluate/manifest.json",
        lambda h: read_manifest(h.root / "evaluate")["split"],
        "hidden",
    ),
    (
        "home/evaluate/result.json",
        lambda _: record("home/evaluate/result.json", Evaluation).valid,
        1,
    ),
    ("home/noise/result.json", lambda _: record("home/noise/result.json", Noise).post, 0.375),
    ("home/train/manifest.json", lambda _: checkpoints.stored_settings(TRAIN).outer.steps, 2),
    ("home/train/steps.jsonl", lambda _: checkpoints.read_steps(TRAIN)[0].groups[0], "00000"),
    ("home/train/flight.json", lambda _: len(read_flight(TRAIN).groups[0].traces[1].sampled), 4),
    ("home/tune/manifest.json", lambda h: find_source("tune", h.root).task().rows.label, "label"),
    (
        "home/tune/tune.json",
        lambda home: read_record(home.root / "tune/tune.json", TuneResult, "").post,
        2 / 3,
    ),
    (
        "home/tune/task/dev.jsonl",
        lambda home: read_rows(find_source("tune", home.root).task().rows, "dev")[0].answer,
        "colour",
    ),
    ("calls.jsonl", cached_call, "waiting"),
    (
        "export/export.json",
        lambda home: find_source("export", home.root).export_record()["kind"],
        "student",
    ),
    (
        "tinker-checkpoint/tinker.json",
        lambda _: checkpoints.tinker_state(Path("tinker-checkpoint")),
        "tinker://run/weights/000001",
    ),
]
each_reader = pytest.mark.parametrize(
    ("file", "read", "value"), READERS, ids=[file for file, _, _ in READERS]
)


@each_reader
def test_it_opens(home, file, read, value):
    assert read(home) == pytest.approx(value)


@each_reader
def test_a_newer_format_says_to_upgrade(home, file, read, value):
    path = Path(file)
    path.write_text(re.sub(r'"format": ?1', '"format": 2', path.read_text(), count=1))
    with pytest.raises(nestrl.UserError, match="format 2 is from a newer release"):
        read(home)


@each_reader
def test_a_damaged_file_is_named(home, file, read, value):
    path = Path(file)
    # A line that is cut short is only skipped.
    is_lines = path.suffix == ".jsonl" or path.parent.name == ".calls"
    path.write_text("[]\n" if is_lines else path.read_text()[:40])
    with pytest.raises(nestrl.UserError, match=f"{path.name}: (damaged|not valid)") as caught:
        read(home)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("file", "field"),
    [
        ("tune/tune.json", "splits"),
        ("tune/predictions.jsonl", "score"),
        ("train/manifest.json", "level"),
    ],
)
@pytest.mark.slow
def test_export_names_a_file_that_lacks_a_field(home, file, field):
    path = home.root / file
    is_lines = path.suffix == ".jsonl"
    stored = json.loads(path.read_text().splitlines()[0] if is_lines else path.read_text())
    del stored.get("tasks", [stored])[0][field]
    path.write_text(json.dumps(stored))
    with pytest.raises(nestrl.UserError, match=f"{path.name}: damaged .{field}: missing"):
        nestrl.export(path.parent, rows=int(is_lines), home=home.root)


def test_a_field_that_this_release_lacks_says_to_upgrade(home):
    manifest = read_manifest(TRAIN)
    manifest["settings"]["outer"]["new"] = 1
    (TRAIN / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(nestrl.UserError, match=r"the field outer\.new is from a newer release"):
        checkpoints.stored_settings(TRAIN)


def test_a_stored_episode_is_paid_as_it_was_and_a_new_one_is_not(home):
    saved = SavedEpisode.at(EPISODE)
    assert with_reward(saved.result, saved.settings.reward) == saved.result
    assert with_reward(saved.result, load_settings().reward).reward > saved.result.reward


@pytest.mark.slow
def test_a_stored_episode_replays_under_its_formula(home):
    settings = load_settings(SavedEpisode.at(EPISODE).settings, {"workers": 1})
    again = nestrl.replay(EPISODE, settings=settings, home=home.root)
    assert again.differences == () and again.reward == 0.40625


def test_a_stored_run_keeps_how_it_learns_when_its_profile_is_named_again(home):
    stored = checkpoints.stored_settings(TRAIN)
    resumed = with_profile(stored, "nano")
    assert (resumed.reward.uplift, resumed.outer) == ("floored", stored.outer)
    assert (resumed.outer.algo.max_shortfall, resumed.outer.scheduler.warmup_steps) == (0, 0)


def test_the_queue_goes_on_and_mends_itself(home):
    queue = Queue(home.queue, lease_seconds=1e6)
    assert queue.progress(RUNNING) == 1 and queue.renew(LEASE)
    assert queue.read(queue.claim("other")).seed == 2 and queue.counts() == (0, 2)
    assert (home.root / queue.result(TRAINED).trained.adapter).is_dir()
    for name in (f"done/{TRAINED}.json", f"running/{QUEUED}.lease"):
        (home.queue / name).write_text('{"for')
    assert queue.result(TRAINED) is None and not queue.renew(Lease(QUEUED, "other"))


@pytest.mark.slow
def test_a_run_can_be_resumed(home):
    settings, model = checkpoints.stored_settings(TRAIN), load_model("nano-small", "cpu")
    tasks = [Task.model_validate(task) for task in read_manifest(TRAIN)["tasks"]]
    checkpoints.require_same_run(TRAIN, settings, tasks, None)
    harder = tasks[0].model_copy(update={"level": 4})
    with pytest.raises(nestrl.UserError, match="task calc_chain, level was 3 and is now 4"):
        checkpoints.require_same_run(TRAIN, settings, [harder], None)
    folder = checkpoints.find_adapter(home, "train@1")
    learner = Learner(model, Adapter.load(folder, model.shapes, model.device), settings.outer, 2)
    learner.load_state(state := folder / "learner.pt")
    assert learner.step == 1
    state.write_bytes(state.read_bytes()[:5000])
    with pytest.raises(nestrl.UserError, match=r"learner\.pt: damaged.*the one before"):
        learner.load_state(state)


@pytest.mark.parametrize("name", ["tune", "export"])
@pytest.mark.slow
def test_a_student_can_be_used(home, name):
    (made,) = nestrl.predict(name, "and who the blue", home=home.root)
    assert made.prediction in record("home/tune/tune.json", TuneResult).labels


def test_the_rest_opens(home):
    assert find_task("task.json", TaskSettings()).constraints.max_experiments == 1
    assert [pod.usd_per_hour for pod in read_records(home).values()] == [0.9]
    assert home.salt == "format-1"
    model, (warm_start,) = load_model("nano-small", "cpu"), home.warm_starts.iterdir()
    assert Adapter.load(warm_start, model.shapes, model.device).rank == 1


def test_every_format_has_a_version_and_a_place_in_the_docs():
    docs = (FORMAT_1.parents[2] / "docs/reference/home.md").read_text()
    for path in FORMAT_1.rglob("*.json*"):
        if path.name != "adapter_config.json" and path.parent.name != "workspace":
            assert re.search(r'"format": ?1\b', path.read_text()), path
            assert path.name in docs or f"{path.parent.name}/" in docs or "pods" in path.parts, path
