"""Workers as child processes of this command, one thread each."""

import errno
import os
import subprocess
import sys
from collections import defaultdict
from contextlib import suppress
from typing import Self

from nestrl.compute.provider import Demand, Provider
from nestrl.engine.cards import GIB, cards_for_jobs, visible_cards
from nestrl.inner.trainer import find_trainer
from nestrl.jobs.queue import LONE_WORKER, Queue, Wanted, new_holder, routes_of
from nestrl.store.home import Home
from nestrl.types.errors import Fault
from nestrl.types.settings import Settings

DISK_FULL_STATUS = 74
"""What a worker exits with when it cannot write."""
EVERY_JOB = "*"

_MAX_DEFAULT_WORKERS = 8
_CARD_PER_WORKER = 16 * GIB
"""This leaves over half of a card to a local agent."""
_MAX_IDLE_DEATHS = 5


def core_count() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def worker_count(settings: Settings, most: int | None = None) -> int:
    """The local workers to start. `most` is how many jobs a command can have at once, if few."""
    if whole := find_trainer(settings.trainer).gpus:
        fitting = max(1, len(cards_for_jobs(whole)))
        return fitting if settings.workers is None else min(settings.workers, fitting)
    if settings.workers is not None:
        return settings.workers
    count = min(core_count(), most or _MAX_DEFAULT_WORKERS, _MAX_DEFAULT_WORKERS)
    if settings.device != "cpu" and (cards := visible_cards()):
        return min(count, max(1, cards[0].memory // _CARD_PER_WORKER))
    return count


def own_cards(settings: Settings) -> list[dict[str, str]]:
    """The variables that give each worker cards of its own, if its jobs take whole ones."""
    whole = find_trainer(settings.trainer).gpus
    return [
        # These are nvidia-smi's numbers, and by default CUDA has an order of its own.
        {"CUDA_DEVICE_ORDER": "PCI_BUS_ID", "CUDA_VISIBLE_DEVICES": ",".join(c.number for c in own)}
        for own in (cards_for_jobs(whole) if whole else ())
    ]


class LocalWorkers:
    """Workers that start on first need, so a command with nothing to train pays nothing."""

    def __init__(
        self,
        home: Home,
        settings: Settings,
        most: int | None = None,
        owner: str = LONE_WORKER,
        wanted: Wanted | None = None,
    ) -> None:
        """`most` is how many jobs the command `owner` can have at once, if that is few."""
        self._wanted = wanted
        self._offered: dict[str, set[str]] = defaultdict(set)
        self._queue = Queue(home.queue)
        self._count = worker_count(settings, most)
        self._free_cards = own_cards(settings)
        self._cards: dict[str, dict[str, str]] = {}
        self._home = home
        self._arguments = [settings.model_dump_json(), *routes_of(owner)]
        self._log = home.logs / "workers.log"
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._idle_deaths = 0
        self._results_seen = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes.values():
            process.terminate()
        for name, process in self._processes.items():
            try:
                process.communicate(timeout=5)
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
            self._queue.release(name)
        if self._processes:
            self._home.sweep()

    def tend(self) -> None:
        """Start the workers that are missing, and put back the jobs of those that died."""
        for name, process in list(self._processes.items()):
            if process.poll() is not None:
                self._bury(name)
        if self._idle_deaths >= _MAX_IDLE_DEATHS * max(1, self._count):
            raise Fault(f"workers keep dying before they take a job; see {self._log}")
        while len(self._processes) < self._count:
            self._start(new_holder())
        self._offer(self._queue.waiting(self._wanted) if self._wanted else [EVERY_JOB])

    def _offer(self, job_ids: list[str]) -> None:
        """Name the jobs that they may take. Another command's would be lost when this one ends."""
        for name, process in self._processes.items():
            assert process.stdin
            with suppress(BrokenPipeError, BlockingIOError):
                for job_id in set(job_ids) - self._offered[name]:
                    os.write(process.stdin.fileno(), f"{job_id}\n".encode())
                    self._offered[name].add(job_id)

    def _bury(self, name: str) -> None:
        process, queue = self._processes.pop(name), self._queue
        self._offered.pop(name, None)
        process.communicate()
        if cards := self._cards.pop(name):
            self._free_cards.append(cards)
        self._home.sweep()
        if process.returncode == DISK_FULL_STATUS:
            raise OSError(errno.ENOSPC, "A worker could not write", str(self._home.root))
        had_job = queue.release(name, fault=f"its worker died with status {process.returncode}")
        # Only deaths in a row count, since a run of days may lose many a worker.
        if (results := queue.last_change_of_results()) != self._results_seen:
            self._results_seen, self._idle_deaths = results, 0
        self._idle_deaths += not had_job

    def _start(self, name: str) -> None:
        module = [sys.executable, "-P", "-m", "nestrl.compute.child"]
        self._log.parent.mkdir(exist_ok=True)
        self._cards[name] = cards = self._free_cards.pop(0) if self._free_cards else {}
        with self._log.open("ab") as log:
            self._processes[name] = process = subprocess.Popen(
                [*module, str(self._home.root), name, *self._arguments],
                # The whole environment, since the user's own tools run there.
                env=os.environ
                | {"OMP_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"}
                | cards,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                # Ctrl-C then reaches only the command, which stops its workers in order.
                process_group=0,
            )
        assert process.stdin
        os.set_blocking(process.stdin.fileno(), False)


class Local(Provider):
    is_remote = False

    def workers(self, demand: Demand) -> LocalWorkers:
        owner = demand.ledger.run
        return LocalWorkers(demand.home, demand.settings, demand.most_jobs, owner, demand.wanted)


PROVIDER = Local()
