"""Which tasks the agent trains on, and in what order."""

import functools
import random
from collections.abc import Sequence

from nestrl.tasks.catalog import built_in_tasks, find_task, find_tasks
from nestrl.tasks.families import CORE, built_in_family, family_of, find_family
from nestrl.types.errors import UserError
from nestrl.types.settings import Settings
from nestrl.types.task import Task

_FIRST_DEMONSTRATED = 10_000_000


def held_out(settings: Settings) -> set[str]:
    asked = {find_family(name).name for name in settings.outer.hold_out}
    return asked | {family.name for family in CORE.values() if family.held_out}


def is_held_out(name: str, settings: Settings) -> bool:
    return name in held_out(settings) or bool((own := built_in_family(name)) and own.held_out)


def open_tasks(settings: Settings) -> list[Task]:
    """The built-in tasks of every core family that is not held out."""
    families = CORE.keys() - held_out(settings)
    tasks = [t for t in built_in_tasks(settings.tasks).values() if t.family in families]
    if not tasks:
        raise UserError("--hold-out: every family is held out; leave one to train on")
    return tasks


def training_tasks(settings: Settings) -> list[Task]:
    allowed = open_tasks(settings)
    tasks = find_tasks(settings.outer.tasks, settings.tasks)
    for task in tasks:
        if task.salt:
            raise UserError(
                f"--task {task.name}: its splits are public, as a suite's are, so it is for "
                "measuring agents only; train on other tasks"
            )
        if is_held_out(family := family_of(task).name, settings):
            raise UserError(
                f"--task {task.name}: the family {family} is held out; "
                "measure the agent on it with `nestrl evaluate`"
            )
    return tasks or allowed


def demonstrated_task(index: int, settings: Settings) -> Task:
    """The task of the warm start's `index`th demonstration. A writer never meets one twice."""
    if settings.agent.role == "writer":
        return find_task(f"generated:{_FIRST_DEMONSTRATED + index}", settings.tasks)
    return task_at(index, open_tasks(settings), settings.warm_start.seed)


def task_at(index: int, tasks: Sequence[Task], seed: int) -> Task:
    """The task of a run's `index`th group. Each epoch plays every entry of `tasks` once."""
    epoch, place = divmod(index, len(tasks))
    # Tasks that bring their own students are spread evenly too, as if they were one family.
    kinds = tuple(str(task.students or task.family) for task in tasks)
    return tasks[_order(kinds, seed, epoch)[place]]


@functools.lru_cache(maxsize=4)
def _order(families: tuple[str, ...], seed: int, epoch: int) -> list[int]:
    """A shuffle that spreads each family evenly, so that a short run has the whole's mix too."""
    names, places = sorted(set(families)), {}
    for name in names:
        own = [at for at, family in enumerate(families) if family == name]
        for turn, at in enumerate(random.Random(f"{seed} {name} {epoch}").sample(own, len(own))):
            rng = random.Random(f"{seed} families {epoch * len(own) + turn}")
            offset = (rng.sample(names, len(names)).index(name) + 0.5) / len(names)
            places[at] = (turn + offset) / len(own)
    return sorted(places, key=lambda at: places[at])


def job_seed(seed: int, index: int) -> int:
    """The seed of a group's jobs. Its episodes share it, so that only their choices differ."""
    return random.Random(f"{seed} job {index}").getrandbits(31)
