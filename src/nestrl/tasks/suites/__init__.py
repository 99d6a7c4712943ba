"""Public suites: tasks whose limits, students and splits are the same in every home."""

import functools
import tomllib
from pathlib import Path

from nestrl.tasks.families import find_family
from nestrl.types.errors import UserError
from nestrl.types.task import Constraints, Task

SUITES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


@functools.cache
def suite_tasks(name: str) -> tuple[Task, ...]:
    if name not in SUITES:
        raise UserError(f"--suite {name}: no such suite; use {', '.join(SUITES)}")
    suite = tomllib.loads(SUITES[name].read_text())
    generated, written, fields = suite.pop("generated"), suite.pop("written"), []
    first, last = generated["numbers"]
    for family in (find_family(f"generated:{number}") for number in range(first, last + 1)):
        limits = family.varied(Constraints(**generated["constraints"]))
        own = {"name": family.task_name, "level": 1, "constraints": limits}
        fields.append((family, own | {"students": generated["students"]}))
    for family in map(find_family, written["families"]):
        for kind, limits in written["limits"].items():
            own = {
                "name": f"{family.name}-{kind}",
                "level": written["level"],
                "constraints": limits,
            }
            fields.append((family, own | {"students": written["students"]}))
    return tuple(
        Task(family=family.reference, description=family.description, **own, **suite)
        for family, own in fields
    )


def suite_task(name: str) -> Task | None:
    """The task that `SUITE/NAME` stands for, if any."""
    suite, _, own = name.partition("/")
    return next((t for t in (suite_tasks(suite) if suite in SUITES else ()) if t.name == own), None)
