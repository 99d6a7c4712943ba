"""The students' trainer: all that the rest of nestrl asks of one.

The trainer NAME is the `TRAINER` of `nestrl.inner.NAME`, or of a user's `nestrl_trainer_NAME`.
Every command imports that module, so it leaves its heavy imports to its methods.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Protocol

from nestrl.inner.checks import Checks
from nestrl.store.kinds import find_kind
from nestrl.tasks.family import Family
from nestrl.types.job import Job, OnStep, Trained
from nestrl.types.records import Sampler
from nestrl.types.settings import Settings
from nestrl.types.training import JobConfig

NewSampler = Callable[[], Sampler]


class Trainer(Protocol):
    """A way to train and sample a student. A subclass needs a `title`, `train` and `serving`.

    Those two raise `JobError` for what the job caused. Any other error is a fault.
    """

    title: str
    """Its name in messages."""
    note: str = ""
    """What the agent's instructions say of it."""
    gpus: int = 0
    """The whole GPUs that a job takes. With none, a job runs on its `device`, and may share it."""
    continues_adapters: bool = True
    takes_own_loss: bool = False

    def train(self, job: Job, out: Path, on_step: OnStep, settings: Settings) -> Trained:
        """Leave the adapter's folder at `out`. An error from `on_step` stops the training."""

    def serving(
        self, job: Job, adapter: Path | None, settings: Settings
    ) -> AbstractContextManager[NewSampler]:
        """Serve the job's student for scoring, with the adapter if there is one."""

    def key(self, device: str) -> str:
        """Its part of a score's cache key: what decides its numbers on this machine."""
        return device

    def check_family(self, family: Family) -> None:
        """Raise `UserError` for a family that it cannot train for."""
        return

    def check_student(self, name: str) -> None:
        """Raise `UserError` for a model that it cannot train."""
        return

    def config_flaw(self, config: JobConfig) -> str | None:
        """The first setting of an agent's config that it cannot honour, as `field: cause`."""
        return None

    def checks(self, settings: Settings) -> Checks:
        """What it needs of a machine that runs its jobs."""
        return {}

    def preload(self) -> None:
        """Import its heavy libraries, before a job has to wait for them."""
        return


@cache
def find_trainer(name: str) -> Trainer:
    found: Trainer = find_kind("trainer", name, "nestrl.inner", "TRAINER", ["embedded", "prime_rl"])
    return found
