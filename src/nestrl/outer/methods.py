"""A researcher's own advantage, loss and task sampler, in place of the outer loop's."""

import math
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from nestrl.store.user_method import UserMethod
from nestrl.store.user_module import as_number, find_function
from nestrl.types.results import EpisodeResult
from nestrl.types.settings import Settings, own_methods
from nestrl.types.task import Task

if TYPE_CHECKING:
    from nestrl.engine.objective import TokenLoss

Advantage = Callable[[Sequence[EpisodeResult]], list[float | None]]
TaskSampler = Callable[[Sequence[Task], Sequence[EpisodeResult], random.Random], Task]


def method_versions(settings: Settings) -> dict[str, str]:
    """A hash of the file behind each setting that names one."""
    return {key: find_function(key, name).version for key, name in own_methods(settings).items()}


def own_advantage(settings: Settings) -> Advantage | None:
    if (method := _method(settings, "outer.algo.type", "episodes")) is None:
        return None

    def advantages(episodes: Sequence[EpisodeResult]) -> list[float | None]:
        returned = method(list(episodes))
        listed = returned.tolist() if hasattr(returned, "tolist") else returned
        if isinstance(listed, list | tuple) and len(listed) == len(episodes):
            numbers = [None if value is None else as_number(value) for value in listed]
            if all(number is None or math.isfinite(number) for number in numbers):
                return numbers
        method.refuse(returned, f"return a finite number or None for each of {len(episodes)}")

    return advantages


def own_token_loss(settings: Settings) -> "TokenLoss | None":
    if (name := own_methods(settings).get("outer.loss.type")) is None:
        return None
    from nestrl.engine.own_loss import own_loss

    return own_loss(find_function("outer.loss.type", name), settings.method_seconds)


def own_sampler(settings: Settings) -> TaskSampler | None:
    if (method := _method(settings, "outer.sampler", "tasks, episodes, rng")) is None:
        return None

    def sample(tasks: Sequence[Task], past: Sequence[EpisodeResult], rng: random.Random) -> Task:
        task = method(list(tasks), list(past), rng)
        if not (isinstance(task, Task) and task in tasks):
            method.refuse(task, "return one of tasks")
        return task

    return sample


def _method(settings: Settings, key: str, parameters: str) -> UserMethod | None:
    if (name := own_methods(settings).get(key)) is None:
        return None
    found = find_function(key, name).beside_its_modules()
    return UserMethod(found, parameters, settings.method_seconds)
