"""Built-in tasks, and task files."""

import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from nestrl.store.documents import merged, read_document
from nestrl.tasks.families import FAMILIES, find_family, is_family, of_kind
from nestrl.tasks.outside.family import TasksetChoices
from nestrl.tasks.own_family import is_file_name
from nestrl.tasks.suites import SUITES, suite_task, suite_tasks
from nestrl.types.errors import UserError
from nestrl.types.settings import TaskSettings
from nestrl.types.strict import validated
from nestrl.types.task import Constraints, Task, split_version

MAX_RANGE = 10_000
_SUFFIXES = (".toml", ".json")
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
    tasks = {}
    for family in FAMILIES:
        for suffix, vary in _VARIANTS.items():
            fields = {"name": family + suffix, "constraints": vary(_limits(family, settings))}
            tasks[family + suffix] = _complete({"family": family, **fields}, settings)
    return tasks


def find_task(name: str | Path, settings: TaskSettings) -> Task:
    """A built-in task, a family of the user's or of another library, or a JSON or TOML file.

    What a file leaves out comes from the profile.
    """
    if is_family(str(name)) and name not in FAMILIES:
        return _complete({"name": find_family(str(name)).task_name, "family": str(name)}, settings)
    if task := built_in_tasks(settings).get(str(name)) or suite_task(str(name)):
        return task
    path = Path(name).expanduser()
    if not path.is_file():
        cure = "give a name from `nestrl tasks`, a task file, or a family's FILE.py"
        raise UserError(f"no task {str(name)!r}; {cure}")
    fields = _lower_keys(read_document(path), path)
    if isinstance(family := fields.get("family"), str):
        if is_file_name(split_version(family)[0]):
            fields["family"] = str(path.parent / Path(family).expanduser())
        elif family.strip().lower() in FAMILIES:
            fields["family"] = family.strip().lower()
    default_name = "".join(c if c.isalnum() or c in "-_" else "_" for c in path.stem)
    try:
        return _complete({"name": default_name.lstrip("-")[:80], **fields}, settings)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def find_tasks(names: Iterable[str | Path], settings: TaskSettings) -> list[Task]:
    """The tasks of these names, where `KIND:FIRST-LAST` stands for each number in that range.

    A folder stands for its task files, in the order of their names, and a suite for its tasks.
    """
    return [find_task(one, settings) for name in names for one in _expanded(str(name))]


def _expanded(name: str) -> list[str]:
    is_named = is_family(name) or any(name == f + suffix for f in FAMILIES for suffix in _VARIANTS)
    if not is_named and os.path.isdir(folder := Path(name).expanduser()):  # noqa: PTH112
        files = sorted(str(p) for p in folder.glob("[!.]*") if p.suffix.lower() in _SUFFIXES)
        if not 0 < len(files) <= MAX_RANGE:
            raise UserError(f"{name}: put 1 to {MAX_RANGE:,} task files (.toml or .json) in it")
        return files
    if name in SUITES:
        return [f"{name}/{task.name}" for task in suite_tasks(name)]
    if not (found := re.fullmatch(r"(\w+):([0-9]{1,9})-([0-9]{1,9})", name.strip())):
        return [name]
    numbers = range(int(found[2]), int(found[3]) + 1)
    if not 0 < len(numbers) <= MAX_RANGE:
        raise UserError(f"{name}: give 1 to {MAX_RANGE:,} numbers, with the lowest first")
    return [f"{found[1]}:{number}" for number in numbers]


def _lower_keys(fields: dict[str, Any], path: Path) -> dict[str, Any]:
    lowered: dict[str, Any] = {}
    for given, value in fields.items():
        if (key := given.strip().lower()) in lowered:
            raise UserError(f"{path}: {key}: given twice, in different letter case; keep one")
        is_table = key in ("constraints", "splits", "students") and isinstance(value, dict)
        lowered[key] = _lower_keys(value, path) if is_table else value
    return lowered


def _limits(family: str, settings: TaskSettings) -> Constraints:
    allowance = settings.allowances.get(family, settings.constraints.allowance)
    return settings.constraints.model_copy(update={"allowance": allowance})


def _complete(fields: dict[str, Any], settings: TaskSettings) -> Task:
    if "rows" in fields:
        return validated(Task, fields)
    if not isinstance(fields.get("family"), str):
        raise UserError(f"family: missing; give one of {', '.join(FAMILIES)}")
    # Its choices move into the family's reference, so that the task alone finds the same family.
    keys = TasksetChoices.model_fields if of_kind(fields["family"]) else ()
    choices = {key: fields.pop(key) for key in keys if key in fields}
    family = find_family(fields["family"], **choices)
    limits = _limits(family.name, settings)
    defaults = {
        "level": settings.levels.get(family.name, family.default_level),
        "description": family.description,
        "constraints": (family.varied(limits) if settings.varies_limits else limits).model_dump(),
        "splits": {split: min(n, family.most_problems or n) for split, n in settings.splits},
    }
    if isinstance(own := fields.get("students"), dict) and len(own) == 1:
        raise UserError("students: name both the small and the large one, which may be the same")
    task = validated(Task, merged(defaults, fields) | {"family": family.reference})
    if task.level > (most := family.max_level):
        raise UserError(f"level: {family.name} has levels 1 to {most}, not {task.level}")
    if exposing := [name for name in family.hidden_packages if name in task.packages]:
        raise UserError(f"packages: {exposing[0]} holds the hidden problems; remove it")
    needed = [name for name in family.packages if name not in task.packages]
    return task.model_copy(update={"packages": (*task.packages, *needed)})
