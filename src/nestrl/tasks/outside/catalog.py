"""Find another library's family by its name: `LIBRARY:NAME`, then any choices and a version."""

import functools
import json
import re
from typing import Any

from pydantic import ValidationError

from nestrl.store.extras import require_extra
from nestrl.tasks.outside import gym
from nestrl.tasks.outside.family import Choices, OutsideFamily, TasksetChoices
from nestrl.types.errors import UserError
from nestrl.types.strict import explain

CHOICES = tuple(TasksetChoices.model_fields)
"""The keys of a task file that go into the family's reference."""

_MAX_CHARACTERS = 20_000
_REFERENCE = re.compile(
    r"(reasoning[-_]gym|verifiers):([^{#]*)(\{.*\})?(?:#([0-9a-f]{20}))?", re.DOTALL | re.IGNORECASE
)


def is_outside(name: str) -> bool:
    return _REFERENCE.fullmatch(name.strip()) is not None


def find_outside_family(reference: str, **choices: Any) -> OutsideFamily:
    """`choices` replace those in the reference."""
    found = _REFERENCE.fullmatch(reference.strip())
    assert found is not None
    library, name, written, version = found.groups()
    try:
        chosen = json.dumps(json.loads(written or "{}") | choices, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise UserError(f"options: {error}; use plain JSON values") from None
    if len(chosen) > _MAX_CHARACTERS:
        raise UserError(f"options: over {_MAX_CHARACTERS:,} characters; shorten them")
    family = _load(library.lower() == "verifiers", name.strip(), chosen)
    if version and not choices and version != family.version:
        raise UserError(
            f"{family.name}: its code or problems are not those that the task was made with; "
            "name it without the #version, and see that it loads the same problems every time"
        )
    return family


@functools.cache
def _load(is_taskset: bool, name: str, chosen: str) -> OutsideFamily:
    model = TasksetChoices if is_taskset else Choices
    try:
        choices = model.model_validate_json(chosen)
    except ValidationError as error:
        raise UserError(explain(error, model)) from None
    if not isinstance(choices, TasksetChoices):
        return gym.load(name, choices)
    require_extra("verifiers", "verifiers", "verifiers")
    from nestrl.tasks.outside import taskset

    return taskset.load(name, choices)
