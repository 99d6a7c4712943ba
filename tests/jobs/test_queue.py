import asyncio
import errno
import json
import os
import shutil
import tempfile
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

import nestrl
from nestrl.compute.local import LocalWorkers
from nestrl.jobs.client import JobClient
from nestrl.jobs.machine import ThisMachine
from nestrl.jobs.queue import MAX_TRIES, Lease, Queue
from nestrl.jobs.worker import Worker
from nestrl.store.home import Home
from nestrl.tasks.catalog import find_task
from nestrl.types.job import CurvePoint, Job, JobResult, Stage, Trained
from nestrl.types.settings import TaskSettings
from nestrl.types.training import JobConfig
from queued_jobs import PLUGINS, submit, until

TASK = find_task("triage", TaskSettings())
DONE, FAULT = JobResult(status="done"), JobResult(status="fault", cause="no disk")


def job(seed=0, model="nano-small"):
    return Job(task=TASK, model=model, device="cpu", splits={"hidden": "key"}, seed=seed)


def test_a_job_is_claimed_once_and_never_run_twice(tmp_path):
    queue = Queue(tmp_path)
    queue.submit(job())
    lease = queue.claim("a")
    assert queue.read(lease) == job()
    queue.submit(job())
    assert queue.claim("b") is None
    assert queue.finish(lease, DONE)
    queue.submit(job())
    assert (queue.claim("b"), queue.result(job().id)) == (None, DONE)
    assert [path.parent.name for path in tmp_path.glob("*/*")] == ["done"]


def test_only_the_holder_of_a_lease_may_finish(tmp_path):
    Queue(tmp_path).submit(job())
    silent = Queue(tmp_path).claim("a")
    time.sleep(0.01)
    queue = Queue(tmp_path, lease_seconds=0.001)
    taken = queue.claim("b")
    assert not queue.renew(silent)
    assert not queue.finish(silent, JobResult(status="job_failed"))
    assert queue.finish(taken, DONE)
    assert queue.result(job().id) == DONE


def test_a_fault_is_retried_and_then_reported(tmp_path):
    queue = Queue(tmp_path)
    queue.submit(job())
    for _ in range(MAX_TRIES):
        assert queue.result(job().id) is None
        queue.finish(queue.claim("a"), FAULT)
    assert queue.result(job().id).cause == "no disk (3 tries)"
    queue.submit(job())
    assert queue.claim("a") is not None


def test_a_worker_that_stops_cleanly_costs_no_try(tmp_path):
    queue = Queue(tmp_path)
    queue.submit(job())
    for _ in range(MAX_TRIES + 1):
        assert queue.claim("a")
        assert queue.release("a")
    assert queue.result(job().id) is None


def test_a_worker_tells_a_fault_from_a_score(tmp_path):
    home = Home(tmp_path)
    queue, broken = Queue(home.queue), job(model="not a model")
    queue.submit(job())
    queue.submit(broken)
    Worker(home, "w", ThisMachine(nestrl.load_settings())).serve(once=True, on_done=lambda *_: None)
    assert 0 <= queue.result(job().id).scores["hidden"] < 0.5
    assert (queue.result(broken.id).status, queue.result(broken.id).scores) == ("fault", {})


@pytest.mark.parametrize("steps_made", [5, 2])
def test_a_job_that_is_being_scored_shows_all_its_steps(tmp_path, steps_made):
    home, stage = Home(tmp_path), Stage(config=JobConfig(student="small", steps=5))
    queue, shown = Queue(home.queue), []
    queue.submit(fast := Job(task=TASK, model="nano-small", splits={}, stages=(stage,)))

    def train(job, out, on_step):
        for step in range(1, steps_made + 1):
            on_step(CurvePoint(step=step, reward=0, groups_with_signal=0))
        return Trained(adapter=out, curve=(), work=0)

    @contextmanager
    def serving(job, adapter):
        shown.append(queue.progress(fast.id))
        yield

    Worker(home, "w", SimpleNamespace(train=train, serving=serving)).serve(True, lambda *_: None)
    assert (shown, queue.result(fast.id).status) == ([5], "done")


@pytest.mark.slow
def test_the_job_of_a_killed_worker_runs_again(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PLUGINS["PYTHONPATH"])
    home, before = Home(tmp_path), set(psutil.Process().children())
    alone = nestrl.load_settings(overrides={"workers": 1, "trainer": "idle"})
    (slow,) = submit(home, 1, steps=1, trainer="idle", lr=1)
    with LocalWorkers(home, alone) as workers:
        workers.tend()
        (child,) = set(psutil.Process().children()) - before
        until(lambda: Queue(home.queue).progress(slow.id) is not None)
        child.kill()
        assert Queue(home.queue).result(slow.id) is None
        result = asyncio.run(asyncio.wait_for(JobClient(home, alone, workers.tend).run(slow), 120))
    assert result.status == "done"


@pytest.mark.slow
def test_a_commands_worker_leaves_the_job_of_another_command(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", PLUGINS["PYTHONPATH"])
    home = Home(tmp_path)
    alone = nestrl.load_settings(overrides={"workers": 1, "trainer": "idle"})
    theirs, ours = submit(home, 2, steps=1, trainer="idle", lr=0.01)
    with LocalWorkers(home, alone, wanted=lambda job_id: job_id == ours.id) as workers:
        result = asyncio.run(asyncio.wait_for(JobClient(home, alone, workers.tend).run(ours), 120))
        assert result.status == "done"
        assert Queue(home.queue).waiting(lambda job_id: True) == [theirs.id]


def test_an_abandoned_job_does_not_outlive_its_command(tmp_path):
    home = Home(tmp_path)
    queue = Queue(home.queue)
    client = JobClient(home, nestrl.load_settings(), lambda: queue.claim("ours"))
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(client.run(job()), 0.05))
    assert queue.release("ours")
    client.withdraw_abandoned()
    assert queue.claim("next") is None


def test_a_cancelled_wait_withdraws_its_job(tmp_path):
    home = Home(tmp_path)
    client = JobClient(home, nestrl.load_settings(), lambda: None)
    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(client.run(job()), 0.05))
    assert Queue(home.queue).claim("a") is None


def test_a_job_that_was_put_back_goes_first_and_then_the_oldest(tmp_path):
    queue, ids = Queue(tmp_path), [job(seed).id for seed in range(4)]
    for seed, job_id in enumerate(ids):
        queue.submit(job(seed))
        os.utime(tmp_path / "queued" / f"{job_id}.json", (seed, seed))
    assert [queue.claim(holder).job_id for holder in "ab"] == ids[:2]
    Queue(tmp_path).release("b", fault="it died")
    assert [queue.claim(holder).job_id for holder in "cde"] == ids[1:]


class Kill(BaseException):
    pass


@contextmanager
def mishap(kind):
    """A number is how many changes reach the disk before a kill."""
    changes = []

    def mortal(change):
        def run(*args, **options):
            if len(changes) >= kind:
                raise Kill
            changes.append(change)
            return change(*args, **options)

        return run

    def no_space(*args):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        if kind == "full disk":
            patch.setattr(Path, "write_bytes", no_space)
        elif kind is not None:
            for name in ("rename", "replace", "unlink"):
                patch.setattr(Path, name, mortal(getattr(Path, name)))
        with suppress(() if kind is None else (Kill, OSError)):
            yield


@dataclass(frozen=True)
class State:
    place: str = "nowhere"
    """Or `queued`, a holder's name, or a result's status."""
    faults: int = 0


JOBS = {one.id: one for one in map(job, range(2))}
HOLDERS = ("a", "b")
job_ids, holders = st.sampled_from(sorted(JOBS)), st.sampled_from(HOLDERS)
mishaps = st.sampled_from([None, None, None, None, "full disk", 0, 1, 2, 3])


class QueueMachine(RuleBasedStateMachine):
    """Each holder has a `Queue` of its own, as a process does. Any call may meet a mishap."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        self.queue, *own = (Queue(self.root, lease_seconds=1e6) for _ in range(3))
        self.queue_of = dict(zip(HOLDERS, own, strict=True))
        self.model = dict.fromkeys(JOBS, State())

    def teardown(self):
        try:
            self.queue.counts()
            ended = {f"{key}.lease" for key, state in self.model.items() if state == State("done")}
            assert not ended & {path.name for path in self.root.glob("*/*")}
        finally:
            shutil.rmtree(self.root)

    def seen(self, job_id):
        places = [h for h in HOLDERS if self.queue.renew(Lease(job_id, h))]
        places += ["queued"] * (job_id in self.queue.waiting(bool))
        if result := self.queue.result(job_id):
            assert not places, "a job that has ended can run again"
            return State(result.status)
        assert len(places) <= 1
        lease = self.root / "running" / f"{job_id}.lease"
        faults = json.loads(lease.read_text())["faults"] if lease.exists() else 0
        return State(places[0], faults) if places else State()

    def moves(self, job_id, kind, to, by_way_of=None):
        """A mishap may leave the move unmade, or at its one harmless stop on the way."""
        allowed = {to} if kind is None else {to, by_way_of, self.model[job_id]}
        self.model[job_id] = self.seen(job_id)
        assert self.model[job_id] in allowed

    def is_retried(self, job_id, kind):
        faults = self.model[job_id].faults
        to = State("fault") if faults + 1 == MAX_TRIES else State("queued", faults + 1)
        self.moves(job_id, kind, to, State("queued", faults))

    def at(self, place):
        return [job_id for job_id, state in self.model.items() if state.place == place]

    @rule(job_id=job_ids, kind=mishaps)
    def submit(self, job_id, kind):
        with mishap(kind):
            self.queue.submit(JOBS[job_id])
        if self.model[job_id].place in ("nowhere", "fault", "job_failed"):
            self.moves(job_id, kind, State("queued"), State())

    @rule(job_id=job_ids, kind=mishaps)
    def withdraw(self, job_id, kind):
        with mishap(kind):
            self.queue.withdraw(job_id)
        if job_id in self.at("queued"):
            self.moves(job_id, kind, State())

    @rule(holder=holders, kind=mishaps)
    def claim(self, holder, kind):
        if self.at(holder):
            return
        lease = None
        with mishap(kind):
            lease = self.queue_of[holder].claim(holder)
        assert kind is not None or bool(lease) == bool(self.at("queued"))
        if lease:
            assert lease.job_id in self.at("queued")
            assert self.queue.read(lease) == JOBS[lease.job_id]
            self.moves(lease.job_id, None, State(holder, self.model[lease.job_id].faults))

    @rule(holder=holders, status=st.sampled_from(["done", "job_failed", "fault"]), kind=mishaps)
    def finish(self, holder, status, kind):
        for job_id in JOBS:
            is_held = job_id in self.at(holder)
            with mishap(kind):
                result = JobResult(status=status)
                assert self.queue_of[holder].finish(Lease(job_id, holder), result) == is_held
            if is_held and status == "fault":
                self.is_retried(job_id, kind)
            elif is_held:
                self.moves(job_id, kind, State(status))

    @rule(holder=holders, fault=st.sampled_from([None, "it died"]), kind=mishaps)
    def release(self, holder, fault, kind):
        with mishap(kind):
            assert self.queue.release(holder, fault) == bool(self.at(holder))
        for job_id in self.at(holder):
            if fault:
                self.is_retried(job_id, kind)
            else:
                # It needs no space.
                kind = None if kind == "full disk" else kind
                self.moves(job_id, kind, State("queued", self.model[job_id].faults))

    @rule(holder=holders)
    def go_silent(self, holder):
        for job_id in self.at(holder):
            os.utime(self.root / "running" / f"{job_id}.lease", (0, 0))
            self.queue.counts()
            self.is_retried(job_id, None)

    @invariant()
    def the_queue_is_as_the_model_says(self):
        assert {job_id: self.seen(job_id) for job_id in JOBS} == self.model


TestQueueMachine = pytest.mark.slow(QueueMachine.TestCase)
TestQueueMachine.settings = settings(max_examples=25, stateful_step_count=40)
