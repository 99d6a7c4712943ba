"""Workers on a Ray cluster: one is asked for as each job waits, and Ray decides where and when."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Self

from nestrl.compute.ray import driver
from nestrl.compute.ray.relay import Node, Stream
from nestrl.compute.remote.fleet import Fleet
from nestrl.compute.remote.worker import RemoteWorker
from nestrl.jobs.queue import Queue, Wanted, new_holder
from nestrl.jobs.worker import OnDone
from nestrl.store.home import Home
from nestrl.types.errors import Fault
from nestrl.types.settings import Settings

_POLL_SECONDS = 0.2
_AVOID_SECONDS = 600
_MAX_FAILED_STARTS = 3


class RayWorker(RemoteWorker):
    def __init__(
        self, home: Home, settings: Settings, stream: Stream, wanted: Wanted, on_done: OnDone
    ) -> None:
        self.node: Node | None = None
        """Unset while Ray has no place for it."""
        self._stream = stream
        super().__init__(home, settings, new_holder(), wanted, on_done, lambda: None)

    def stop(self, fault: str | None = None) -> None:
        super().stop(fault)
        # Even if its thread has yet to run.
        self._stream.close()

    def _connect(self) -> Stream:
        self._connection = self._stream
        self.node = self._stream.node()
        self._check(self._stream)
        return self._stream


class Cluster(Fleet):
    """One thread asks for workers and lets them go. Each worker has another for its jobs."""

    def __init__(
        self,
        home: Home,
        settings: Settings,
        say: Callable[[str], None],
        wanted: Wanted,
        on_done: OnDone = lambda job_id, result: None,
    ) -> None:
        super().__init__("ray", _POLL_SECONDS, say)
        self._address = driver.find_head(settings.ray.address)
        self._home, self._settings, self._config = home, settings, settings.ray
        self._wanted, self._on_done = wanted, on_done
        self._queue = Queue(home.queue)
        self._workers: list[RayWorker] = []
        self._ending: list[RayWorker] = []
        self._avoided_until: dict[str, float] = {}
        self._failed_starts: list[str] = []
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(driver.joined(self._address))
            self._gpus = driver.gpus_a_job(self._settings)
            # So that a node whose torch cannot use its GPU fails its checks.
            device = "cuda" if self._gpus and self._settings.device != "cpu" else "cpu"
            self._settings = self._settings.model_copy(update={"device": device})
            self._needs = f"{self._config.cpus} CPU and {self._gpus:g} GPU"
            nodes = len(driver.nodes_with(self._config.cpus, self._gpus))
            self._say(f"Ray at {self._address}: a job takes {self._needs}; nodes that fit: {nodes}")
            self._hopeful_at = time.monotonic()
            self._thread.start()
            stack.callback(self._thread.join)
            stack.callback(self._closing.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def _tick(self) -> None:
        avoided = self._avoided()
        for worker in list(self._workers):
            self._watch(worker)
        if set(self._avoided()).difference(avoided):
            # They could still land on that node.
            self._withdraw(len(self._workers))
        self._ending = [worker for worker in self._ending if worker.is_alive]
        waiting, _ = self._queue.counts(self._wanted)
        if not waiting or any(worker.state != "starting" for worker in self._workers):
            self._hopeful_at = time.monotonic()
            self._failed_starts.clear()
        else:
            self._give_up_if_hopeless()
        lacking = waiting - sum(worker.state != "busy" for worker in self._workers)
        for _ in range(min(lacking, self._config.max_jobs - len(self._workers))):
            stream = Stream(self._config.cpus, self._gpus, self._avoided())
            self._workers.append(
                RayWorker(self._home, self._settings, stream, self._wanted, self._on_done)
            )
        # A request that no job needs would have an autoscaler add nodes.
        self._withdraw(max(0, -lacking))

    def _withdraw(self, most: int) -> None:
        """The newest requests that Ray has no place for yet."""
        for worker in [worker for worker in reversed(self._workers) if worker.node is None][:most]:
            self._end(worker)

    def _watch(self, worker: RayWorker) -> None:
        failure = worker.failure()
        if worker.quiet_seconds > self._config.stuck_seconds:
            failure = f"it said nothing for {self._config.stuck_seconds:g} s"
        if not failure:
            if worker.stop_if_idle(self._config.idle_seconds):
                self._end(worker)
            return
        failure = f"a worker on {worker.node or 'Ray'} failed: {failure}"
        if not worker.node or worker.node.id not in self._avoided():
            self._say(failure)
        if worker.state == "starting":
            self._failed_starts.append(failure)
            if worker.node:
                self._avoided_until[worker.node.id] = time.monotonic() + _AVOID_SECONDS
        self._end(worker, failure)

    def _avoided(self) -> list[str]:
        return [node for node, until in self._avoided_until.items() if time.monotonic() < until]

    def _give_up_if_hopeless(self) -> None:
        """Jobs wait, and no worker serves."""
        if self._failed_starts:
            fit, avoided = driver.nodes_with(self._config.cpus, self._gpus), self._avoided()
            all_failed = fit and fit.issubset(avoided)
            if all_failed or (not avoided and len(self._failed_starts) >= _MAX_FAILED_STARTS):
                raise Fault(f"no node can run jobs; {self._failed_starts[-1]}")
        if time.monotonic() - self._hopeful_at > self._config.start_seconds:
            raise Fault(
                f"Ray had no place with {self._needs} for {self._config.start_seconds:g} s; "
                "see `ray status`, or set ray.cpus and ray.gpus"
            )

    def _end(self, worker: RayWorker, fault: str | None = None) -> None:
        worker.stop(fault)
        self._workers.remove(worker)
        self._ending.append(worker)

    def _end_all(self) -> None:
        for worker in list(self._workers):
            self._end(worker)
        # A call to Ray after the driver has left would start a cluster.
        for worker in self._ending:
            worker.join()
