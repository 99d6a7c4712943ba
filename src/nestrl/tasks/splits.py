"""A task's dev, hidden and sealed problems, drawn from the home's salt or read from its rows."""

import functools
import random
from collections.abc import Sequence
from typing import get_args

from nestrl.tasks.families import family_of
from nestrl.tasks.family import Family
from nestrl.types.errors import UserError
from nestrl.types.records import Problem, identity
from nestrl.types.strict import digest
from nestrl.types.task import Split, Task

_SPLITS: tuple[Split, ...] = get_args(Split)
_MAX_MISSES = 2000


def split_problems(task: Task, split: Split, salt: str) -> tuple[Problem, ...]:
    if not (family := family_of(task)).has_generator:
        # A task that asks for fewer gets them from all over the file, which may be sorted.
        stored = family.stored_problems(split)
        size = min(len(stored), getattr(task.splits, split))
        return tuple(stored[at * len(stored) // size] for at in range(size))
    salt = task.salt or salt
    seed = f"{salt} {task.family} {task.level} {split}"
    return _draw(family, task.level, split, getattr(task.splits, split), salt, seed)


def without_overlap(problems: Sequence[Problem], task: Task, salt: str) -> tuple[Problem, ...]:
    """Training problems, less those that match a hidden or sealed one."""
    held = (*split_problems(task, "hidden", salt), *split_problems(task, "sealed", salt))
    return tuple(
        p for p, taken in zip(problems, are_among(problems, held), strict=True) if not taken
    )


def are_among(problems: Sequence[Problem], others: Sequence[Problem]) -> list[bool]:
    known = {identity(problem) for problem in others}
    return [identity(problem) in known for problem in problems]


@functools.lru_cache(maxsize=64)
def _draw(
    family: Family, level: int, split: Split, size: int, salt: str, seed: str
) -> tuple[Problem, ...]:
    rng = random.Random(seed)
    examples = set(map(identity, family.examples(level)))
    found: dict[tuple[str, str], Problem] = {}
    misses = 0
    while len(found) < size:
        problem = family.problem(rng, level)
        same = identity(problem)
        # A problem's own hash picks its split, so splits of any size or task never meet.
        owner = _SPLITS[int(digest([salt, *same]), 16) % len(_SPLITS)]
        if owner == split and same not in found and same not in examples:
            found[same], misses = problem, 0
        elif (misses := misses + 1) > _MAX_MISSES:
            raise UserError(
                f"splits.{split}: {family.name} has only about {len(found)} such problems "
                f"at level {level}; ask for fewer"
            )
    return tuple(found.values())
