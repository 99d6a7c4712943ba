"""Built-in tasks, and task files."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from nestrl.store.documents import merged, read_document
from nestrl.tasks.families import FAMILIES, find_family
from nestrl.tasks.outside.catalog import CHOICES, find_outside_family, is_outside
from nestrl.tasks.own_family import installed, is_file_name
from nestrl.types.errors import UserError
from nestrl.types.settings import TaskSettings
from nestrl.types.strict import explain
from nestrl.types.task import Constraints, Task

# Each variant tightens one of the profile's constraints, so that no config is best on all.
_VARIANTS: dict[str, Callable[[Constraints], dict[str, Any]]] = {
    "": lambda base: {},
    "-brief": lambda base: {"max_steps": max(1, base.max_steps // 2)},
    "-small": lambda base: {"students": ["small"]},
    "-thrifty": lambda base: {"allowance": base.allowance / 3},
}


def built_in_tasks(settings: TaskSettings) -> dict[str, Task]:
    for family in (*settings.levels, *settings.allowances):
        find_family(family)
    return {
        family + suffix: _complete(
            {
                "name": family + suffix,
                "family": family,
                "constraints": vary(_limits(family, settings)),
            },
            settings,
        )
        for family in FAMILIES
        for suffix, vary in _VARIANTS.items()
    }


def find_task(name: str | Path, settings: TaskSettings) -> Task:
    """A built-in task, a family of the user's or of another library, or a JSON or TOML file.

    What a file leaves out comes from the profile.
    """
    if task := built_in_tasks(settings).get(str(name)):
        return task
    if is_outside(str(name)):
        plain = re.sub(r"[^\w.-]", "_", find_family(str(name)).name.partition(":")[2])
        return _complete({"name": plain.lstrip(".-")[:80], "family": str(name)}, settings)
    if is_file_name(str(name)) or str(name) in installed():
        return _complete({"name": find_family(str(name)).name, "family": str(name)}, settings)
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(f"no task {str(name)!r}; give a task file, or a name from `nestrl tasks`")
    fields = _lower_keys(read_document(path), path)
    if isinstance(family := fields.get("family"), str):
        if is_file_name(family):
            fields["family"] = str(path.parent / Path(family).expanduser())
        elif family.strip().lower() in FAMILIES:
            fields["family"] = family.strip().lower()
    default_name = "".join(c if c.isalnum() or c in "-_" else "_" for c in path.stem)
    try:
        return _complete({"name": default_name.lstrip("-")[:80], **fields}, settings)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _lower_keys(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for given, value in fields.items():
        if (key := given.strip().lower()) in lowered:
            raise UserError(f"{path}: {key}: given twice, in different letter case; keep one")
        is_table = key in ("constraints", "splits") and isinstance(value, dict)
        lowered[key] = _lower_keys(value, path) if is_table else value
    return lowered


def _limits(family: str, settings: TaskSettings) -> Constraints:
    allowance = settings.allowances.get(family, settings.constraints.allowance)
    return settings.constraints.model_copy(update={"allowance": allowance})


def _complete(fields: dict[str, Any], settings: TaskSettings) -> Task:
    if "rows" in fields:
        return _validated(fields)
    if not isinstance(fields.get("family"), str):
        raise UserError(f"family: missing; give one of {', '.join(FAMILIES)}")
    if is_outside(fields["family"]):
        fields = _with_outside_family(fields, settings)
    family = find_family(fields["family"])
    defaults = {
        "level": settings.levels.get(family.name, family.default_level),
        "description": family.description,
        "constraints": _limits(family.name, settings).model_dump(),
        "splits": settings.splits.model_dump(),
    }
    task = _validated(merged(defaults, fields) | {"family": family.reference})
    if task.level > family.max_level:
        raise UserError(
            f"level: {family.name} has levels 1 to {family.max_level}, not {task.level}"
        )
    return task


def _with_outside_family(fields: dict[str, Any], settings: TaskSettings) -> dict[str, Any]:
    """Its choices move into its reference, and it brings defaults of its own."""
    family = find_outside_family(fields["family"], **{k: fields[k] for k in CHOICES if k in fields})
    rest = {key: value for key, value in fields.items() if key not in CHOICES}
    sizes = {split: min(size, family.most_problems or size) for split, size in settings.splits}
    if isinstance(listed := rest.get("packages", []), list):
        if exposing := [name for name in family.hidden_packages if name in listed]:
            raise UserError(f"packages: {exposing[0]} holds the hidden problems; remove it")
        rest["packages"] = [*listed, *(name for name in family.packages if name not in listed)]
    return merged({"splits": sizes}, rest) | {"family": family.reference}


def _validated(fields: dict[str, Any]) -> Task:
    try:
        return Task.model_validate(fields)
    except ValidationError as error:
        raise UserError(explain(error, Task)) from None
