"""The controller's side of the queue: make jobs, wait for them, and freeze baselines."""

import asyncio
import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from nestrl.inner.trainer import find_trainer
from nestrl.jobs.probe import ValidatedWorkspace
from nestrl.jobs.queue import LONE_WORKER, Queue
from nestrl.rollouts.students import check_student, check_task
from nestrl.sandbox.policy import package_paths, require_confinable
from nestrl.scoring.baselines import baseline_key, freeze, frozen_score
from nestrl.store.home import Home
from nestrl.store.models import model_folder, portable_name
from nestrl.store.user_module import find_function
from nestrl.tasks.families import family_of
from nestrl.tasks.family import Family
from nestrl.tasks.splits import without_overlap
from nestrl.types.errors import Fault, UserError
from nestrl.types.job import Job, JobResult, OwnLoss, route
from nestrl.types.settings import Settings
from nestrl.types.task import Split, Task
from nestrl.types.training import StudentSize

_POLL_SECONDS = 0.04
_POLLS_TO_RESUBMIT = 125


@dataclass
class JobClient:
    home: Home
    settings: Settings
    tend_workers: Callable[[], None]
    """Starts workers, and replaces dead ones. It is called while a job waits."""
    is_remote: bool = False
    owner: str = LONE_WORKER
    """The command whose workers alone run the jobs that call the user's own files."""
    repeat: str = ""
    """Set it, and students are trained again even if the home has their results."""
    on_result: Callable[[Job, JobResult], None] = lambda job, result: None
    """Hears of every job that ends."""

    def __post_init__(self) -> None:
        self.trainer = find_trainer(self.settings.trainer)
        self._loss = self._own_loss()
        self._queue = Queue(self.home.queue)
        self._abandoned: list[str] = []
        self._awaited: Counter[str] = Counter()

    def _own_loss(self) -> OwnLoss | None:
        """The user's loss for students, tried here so that a mistake in it costs no job."""
        if self.settings.inner.loss is None:
            return None
        from nestrl.engine.own_loss import own_loss

        found, seconds = (
            find_function("inner.loss", self.settings.inner.loss),
            self.settings.method_seconds,
        )
        if self.is_remote or not self.trainer.takes_own_loss:
            raise UserError("inner.loss: your own loss needs trainer=embedded and compute=local")
        if not found.is_importable:
            raise UserError(
                "inner.loss: workers must load it, so define it at the top of a file of its own"
            )
        own_loss(found, seconds)
        return OwnLoss(
            file=found.file.resolve(), name=found.name, text=found.source, seconds=seconds
        )

    def awaits(self, job_id: str) -> bool:
        return self._awaited[job_id] > 0

    def warm_up(self) -> None:
        """Start the workers now, so that they load while the agent does."""
        self.tend_workers()

    def withdraw_abandoned(self) -> None:
        """Stopping a worker puts its job back. If nobody waits for it, it must not run later."""
        for job_id in self._abandoned:
            self._queue.withdraw(job_id)

    def check(self, task: Task) -> None:
        """Raise now what would otherwise be found after a paid conversation."""
        self.check_family(family_of(task))
        check_task(task, self.settings.students)
        for size in task.constraints.students:
            self.fetch_student(getattr(task.students_under(self.settings.students), size))
            self.scoring(task, size, None, ["hidden", "sealed"])
        readable = [path for package in task.packages for path in package_paths(package)]
        if self.settings.sandbox.enabled:
            require_confinable(readable)

    def check_family(self, family: Family) -> None:
        self.trainer.check_family(family)
        if self.is_remote and family.needs_this_machine:
            raise UserError(f"{family.needs_this_machine}; use --set compute=local")

    def fetch_student(self, student: str) -> None:
        """Download a student if its config passes, and then check its weights too."""
        check_student(student)
        model_folder(student)
        check_student(student)

    def scoring(
        self, task: Task, size: StudentSize, adapter: Path | None, splits: Sequence[Split]
    ) -> Job:
        """A job that only scores the student, with the adapter if there is one."""
        model = portable_name(getattr(task.students_under(self.settings.students), size))
        trainer, device = self.settings.trainer, self.settings.device
        if self.is_remote and device != "cpu":
            # Other machines' cards are not known here, so each kind of compute keeps its scores.
            sampler = f"{trainer}, {self.settings.compute}, {device}"
        else:
            sampler = f"{trainer}, {self.trainer.key(device)}"
        sampler, salt = f"{sampler}, {self.settings.precision}", self.home.salt
        return Job(
            task=task,
            model=model,
            trainer=trainer,
            device=device,
            precision=self.settings.precision,
            splits={split: baseline_key(model, sampler, task, split, salt) for split in splits},
            parent=adapter,
            route=route(self.owner if family_of(task).runs_user_code else ""),
        )

    def job(
        self,
        task: Task,
        files: Mapping[str, str],
        passed: ValidatedWorkspace,
        splits: Sequence[Split],
        seed: int,
        share: float = 1.0,
    ) -> Job:
        """A job that trains, on so large a `share` of the task's allowance, and then scores."""
        allowance = task.constraints.allowance * share
        limits = task.constraints.model_copy(update={"allowance": allowance})
        training = {
            "task": task.model_copy(update={"constraints": limits}),
            "seed": seed,
            "stages": passed.stages,
            "files": {name: text for name, text in files.items() if name != "INSTRUCTIONS.md"},
            "problems": tuple(without_overlap(passed.problems, task, self.home.salt)),
            "sandbox": self.settings.sandbox,
            "repeat": self.repeat,
            **({"loss": self._loss, "route": route(self.owner)} if self._loss else {}),
        }
        return self.scoring(task, passed.config.student, None, splits).model_copy(update=training)

    def experiment(
        self,
        task: Task,
        files: Mapping[str, str],
        passed: ValidatedWorkspace,
        share: float,
        seed: int,
        parent: Path | None,
    ) -> Job:
        """A job on unfiltered problems: the agent could read from its curve which had gone."""
        job = self.job(task, files, passed, ["dev"], seed, share)
        return job.model_copy(update={"problems": tuple(passed.problems), "parent": parent})

    async def run(self, job: Job, on_step: Callable[[int], None] | None = None) -> JobResult:
        self._queue.submit(job)
        self._awaited[job.id] += 1
        polls = itertools.count(1)
        try:
            while (result := self._queue.result(job.id)) is None:
                self.tend_workers()
                if on_step and (step := self._queue.progress(job.id)) is not None:
                    on_step(step)
                if next(polls) % _POLLS_TO_RESUBMIT == 0 and not self._queue.result(job.id):
                    # Another command that waited for the same job may have withdrawn it.
                    self._queue.submit(job)
                await asyncio.sleep(_POLL_SECONDS)
        except BaseException:
            self._abandoned.append(job.id)
            self._queue.withdraw(job.id)
            raise
        finally:
            self._awaited[job.id] -= 1
        self.on_result(job, result)
        return result

    async def baselines(self, task: Task, split: Split) -> dict[StudentSize, float]:
        """The frozen score of each student that the task allows, made now if need be."""
        check_task(task, self.settings.students)
        sizes = task.constraints.students
        scores = await asyncio.gather(*(self._baseline(task, size, split) for size in sizes))
        return dict(zip(sizes, scores, strict=True))

    async def _baseline(self, task: Task, size: StudentSize, split: Split) -> float:
        job = self.scoring(task, size, None, [split])
        key = job.splits[split]
        if (score := frozen_score(self.home, key)) is None:
            result = await self.run(job)
            if result.status != "done":
                raise Fault(f"cannot score the untrained {job.model}: {result.cause}")
            score = result.scores[split]
            about = {"student": job.model, "family": task.family, "level": task.level}
            freeze(self.home, key, score, **about, split=split)
        return score
