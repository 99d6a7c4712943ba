"""The process that `LocalWorkers` starts: a worker that ends with its parent."""

import gc
import io
import os
import signal
import sys
import threading
import time

from nestrl.compute.local import DISK_FULL_STATUS, EVERY_JOB
from nestrl.inner.trainer import find_trainer
from nestrl.jobs.machine import ThisMachine
from nestrl.jobs.queue import jobs_of
from nestrl.jobs.worker import Worker
from nestrl.store.home import Home
from nestrl.types.errors import is_disk_full
from nestrl.types.settings import Settings

_GRACE_SECONDS = 10


def main(home: str, name: str, settings_json: str, *routes: str) -> None:
    # The agent's sampling feeds every worker, so it goes first when cores are short.
    os.nice(5)
    offered: set[str] = set()
    threading.Thread(target=_listen, args=[offered], daemon=True).start()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    settings = Settings.model_validate_json(settings_json)
    # By default the collector would walk all that torch imports, again and again.
    gc.set_threshold(50_000, 20, 100)
    find_trainer(settings.trainer).preload()
    can_run = jobs_of(settings.trainer, routes)

    def wanted(job_id: str) -> bool:
        return (job_id in offered or EVERY_JOB in offered) and can_run(job_id)

    worker = Worker(Home(home), name, ThisMachine(settings), wanted)
    try:
        worker.serve(once=False, on_done=lambda *_: None)
    except OSError as error:
        if not is_disk_full(error):
            raise
        # The log is on the same disk, so the status has to say it.
        sys.exit(DISK_FULL_STATUS)


def _listen(offered: set[str]) -> None:
    """Standard input has the ids of the parent's jobs, and closes however the parent ends."""
    # Unbuffered, since a buffer's lock would hold up the interpreter's exit.
    for line in io.FileIO(sys.stdin.fileno(), closefd=False):
        offered.add(line.decode().strip())
    os.kill(os.getpid(), signal.SIGTERM)
    # The handler waits for any long call into torch, and a finalizer can swallow its exit.
    time.sleep(_GRACE_SECONDS)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
