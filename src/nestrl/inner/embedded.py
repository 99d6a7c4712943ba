"""The embedded trainer: nestrl's own engine, in the worker's process. `loop.py` is its GRPO."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

from nestrl.engine.processor import uses_gpu
from nestrl.inner.checks import Checks, check_device
from nestrl.inner.trainer import NewSampler, Trainer
from nestrl.sandbox.workspace import SandboxedWorkspace
from nestrl.tasks.families import family_of
from nestrl.types.errors import JobError
from nestrl.types.job import Job, OnStep, Trained
from nestrl.types.settings import Settings


class Embedded(Trainer):
    title = "the embedded trainer"
    takes_own_loss = True
    _student: str | None = None

    def train(self, job: Job, out: Path, on_step: OnStep, settings: Settings) -> Trained:
        from nestrl.inner.stages import train_stages

        user = family_of(job.task).user_code()
        workspace = SandboxedWorkspace(
            job.files, job.sandbox, job.task.packages, seed=job.seed, user=user
        )
        with workspace as env, self._sharing_the_machine(job):
            return train_stages(job, env, out, on_step)

    @contextmanager
    def serving(self, job: Job, adapter: Path | None, settings: Settings) -> Iterator[NewSampler]:
        from nestrl.engine.lora import Adapter
        from nestrl.engine.model import load_model

        with self._sharing_the_machine(job):
            is_exact = family_of(job.task).is_served and not uses_gpu(job.device)
            model = load_model(job.model, job.device, "fp32" if is_exact else job.precision)
            loaded = Adapter.load(adapter, model.shapes, model.device) if adapter else None
            yield lambda: model.sampler(loaded, 0)

    def key(self, device: str) -> str:
        return "cuda" if uses_gpu(device) else "cpu"

    def checks(self, settings: Settings) -> Checks:
        return {"device": lambda: check_device(settings.device)}

    def preload(self) -> None:
        import_module("nestrl.inner.stages")

    @contextmanager
    def _sharing_the_machine(self, job: Job) -> Iterator[None]:
        """Use idle cores, leave room on a GPU, and say whose fault a lack of memory is."""
        from nestrl.engine import cores, memory
        from nestrl.engine.model import forget_models

        if uses_gpu(job.device) and job.model != self._student:
            forget_models()
            memory.release_gpu()
        self._student = job.model
        try:
            with memory.explaining_memory(), cores.using_idle_cores():
                yield
        except memory.OutOfMemory as error:
            if error.is_crowded_out:
                raise
            raise JobError(str(error)) from error
        finally:
            memory.release_gpu()


TRAINER = Embedded()
