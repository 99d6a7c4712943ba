"""A worker: it takes jobs from the queue, trains the student and scores it."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from nestrl.jobs.machine import Machine
from nestrl.jobs.queue import Lease, Queue, Wanted, any_job
from nestrl.scoring import evaluator
from nestrl.store.home import Home
from nestrl.tasks.families import family_of
from nestrl.tasks.splits import split_problems
from nestrl.types.errors import Fault, JobError, is_disk_full
from nestrl.types.job import CurvePoint, Job, JobResult, Prediction, Trained
from nestrl.types.task import Split

OnDone = Callable[[str, JobResult], None]

_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 0.5

log = logging.getLogger(__name__)


class Worker:
    """A taker of jobs, which runs beside the home. Its machine may be anywhere."""

    def __init__(self, home: Home, name: str, machine: Machine, wanted: Wanted = any_job) -> None:
        self._home = home
        self._machine = machine
        self._wanted = wanted
        self._name = name
        self._queue = Queue(home.queue)

    def serve(self, once: bool, on_done: OnDone) -> None:
        """Take job after job. With `once`, return when the queue is empty."""
        try:
            while True:
                if lease := self.claim():
                    self.work(lease, on_done)
                elif once:
                    return
                else:
                    time.sleep(_POLL_SECONDS)
        finally:
            self._queue.release(self._name)

    def claim(self) -> Lease | None:
        return self._queue.claim(self._name, self._wanted)

    def work(self, lease: Lease, on_done: OnDone) -> JobResult:
        """One try at a job. `on_done` hears of it unless the lease was lost."""
        try:
            with self._renewing(lease):
                result = self._attempt(lease)
            is_ours = self._queue.finish(lease, result)
        except OSError:
            # The home cannot be written, which must not cost the job a try.
            self._queue.release(self._name)
            raise
        if is_ours:
            on_done(lease.job_id, result)
        return result

    def _attempt(self, lease: Lease) -> JobResult:
        """The job's boundary, where an error is put down to the job or to the machine."""
        started = time.monotonic()
        try:
            job = self._queue.read(lease)
            trained = self._train(job, lease) if job.stages else None
            made = self._predict(job, trained)
            are_kept = family_of(job.task).keeps_predictions or job.task.constraints.max_experiments
            result = JobResult(
                status="done",
                trained=trained,
                scores={split: evaluator.mean_score(made[split]) for split in made},
                by_problem={split: tuple(one.score for one in made[split]) for split in made},
                predictions=made if are_kept else {},
            )
        except JobError as error:
            result = JobResult(status="job_failed", cause=str(error))
        except Fault as error:
            result = JobResult(status="fault", cause=str(error)[:1000])
        except Exception as error:
            if is_disk_full(error):
                raise
            log.exception("job %s", lease.job_id)
            result = JobResult(status="fault", cause=f"{type(error).__name__}: {error}"[:300])
        return result.model_copy(update={"seconds": time.monotonic() - started})

    def _train(self, job: Job, lease: Lease) -> Trained:
        next_word = 0.0

        def on_step(point: CurvePoint) -> None:
            nonlocal next_word
            if time.monotonic() < next_word:
                return
            next_word = time.monotonic() + _PROGRESS_SECONDS
            if not self._queue.renew(lease, point.step):
                raise Fault("the lease was lost")

        if job.parent:
            job = job.model_copy(update={"parent": self._home.root / job.parent})
        trained = self._machine.train(job, self._home.adapters / lease.job_id, on_step)
        # All of them, so that a watcher sees the end even if the allowance brought it early.
        self._queue.renew(lease, sum(stage.config.steps for stage in job.stages))
        # A path within the home still holds when the home is moved.
        return trained.model_copy(update={"adapter": trained.adapter.relative_to(self._home.root)})

    def _predict(self, job: Job, trained: Trained | None) -> dict[Split, tuple[Prediction, ...]]:
        within = trained.adapter if trained else job.parent
        adapter = self._home.root / within if within else None
        with self._machine.serving(job, adapter) as new_sampler:
            return {
                split: evaluator.predict(
                    new_sampler,
                    job.model,
                    job.task,
                    split_problems(job.task, split, self._home.salt),
                )
                for split in job.splits
            }

    @contextmanager
    def _renewing(self, lease: Lease) -> Iterator[None]:
        over = threading.Event()

        def renew() -> None:
            while not over.wait(self._queue.lease_seconds / 6):
                self._queue.renew(lease)

        thread = threading.Thread(target=renew, daemon=True)
        thread.start()
        try:
            yield
        finally:
            over.set()
            thread.join()
