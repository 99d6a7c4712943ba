"""The built-in families, and the lookup from a name to a family.

`KIND:NAME` is made by `make_family(name, choices)` in this package's module KIND, or in a user's
`nestrl_family_KIND`. So a new kind is one new file.
"""

import functools
import json
import re
from pathlib import Path
from typing import cast

from nestrl.store.kinds import find_kind
from nestrl.tasks.families import (
    basket_total,
    calc_chain,
    code_fix,
    orders,
    persona_lookup,
    room_booking,
    treasure_trail,
    triage,
)
from nestrl.tasks.family import Family
from nestrl.tasks.module_family import ModuleFamily
from nestrl.tasks.own_family import find_own_family, installed, is_file_name
from nestrl.tasks.rewarded_rows import RewardedRows
from nestrl.tasks.rows import RowsFamily
from nestrl.types.errors import UserError
from nestrl.types.records import Json
from nestrl.types.task import Rows, Task, is_generated, split_version

_BUILT_IN = (
    ModuleFamily(calc_chain, example_seeds=(10,)),
    ModuleFamily(persona_lookup),
    ModuleFamily(basket_total),
    ModuleFamily(treasure_trail),
    ModuleFamily(room_booking, example_seeds=(5,)),
    ModuleFamily(triage, held_out=True),
    ModuleFamily(orders, (0, 6, 1), orders.budget, needs_pretrained_student=True),
    ModuleFamily(code_fix, budget=code_fix.budget, needs_pretrained_student=True),
)
FAMILIES = {family.name: family for family in _BUILT_IN}
CORE = {family.name: family for family in _BUILT_IN if not family.needs_pretrained_student}
"""The families of the shipped weights, and of `train` and `pretrain` unless they name others."""

_SHIPPED_KINDS = ("generated", "reasoning_gym", "verifiers")
_MAX_CHOICES_CHARACTERS = 20_000


@functools.lru_cache(maxsize=4)
def rows_family(rows: Rows) -> RowsFamily:
    return (RewardedRows if rows.replies and rows.replies.reward else RowsFamily)(rows)


def family_of(task: Task) -> Family:
    return rows_family(task.rows) if task.rows else find_family(task.family)


def find_family(reference: str, **choices: object) -> Family:
    """A built-in family, a `KIND:NAME`, or the user's own by path or entry point.

    `choices` replace those in the reference. With a `#version` a family is looked up only once.
    """
    origin, version = split_version(reference)
    return _pinned(origin, version) if version and not choices else _current(origin, choices)


def is_family(name: str) -> bool:
    """Whether a name stands for a family that is not built in. Nothing is loaded."""
    origin = split_version(name)[0]
    return bool(of_kind(origin)) or is_file_name(origin) or origin in installed()


def family_name(reference: str) -> str:
    """A family's name from its reference alone, since the code behind it may have changed."""
    origin = split_version(reference)[0]
    if of_kind(origin):
        return origin.partition("{")[0]
    return Path(origin).stem if is_file_name(origin) else origin


def built_in_family(name: str) -> Family | None:
    """The built-in family of that name. It runs no other code, so any file may give the name."""
    return find_family(name) if is_generated(name) else FAMILIES.get(name)


def is_safe_to_load(task: Task) -> bool:
    """Whether `family_of(task)`, and that family's files, run no code that the task names."""
    return bool(task.rows) or task.family in FAMILIES or is_generated(task.family)


def of_kind(reference: str) -> tuple[str, str, str] | None:
    """The parts of `KIND:NAME{CHOICES}`, if the reference has that form and is no file's name."""
    origin = split_version(reference.strip())[0]
    found = re.fullmatch(r"([\w-]+):([^{#]*)(\{.*\})?", origin, re.DOTALL)
    if found and not origin.lower().endswith((".py", ".toml", ".json")):
        return found[1].lower().replace("-", "_"), found[2].strip(), found[3] or "{}"
    return None


@functools.cache
def _pinned(origin: str, version: str) -> Family:
    if (family := _current(origin, {})).version == version:
        return family
    if of_kind(origin):
        raise UserError(
            f"{family.name}: its code or problems are not those that the task was made with; "
            "name it without the #version, and see that it loads the same problems every time"
        )
    raise UserError(f"{origin}: edited since the task was read; run the command again")


def _current(origin: str, choices: Json) -> Family:
    if origin in FAMILIES:
        return FAMILIES[origin]
    if parts := of_kind(origin):
        kind, name, written = parts
        try:
            chosen = json.dumps(json.loads(written) | choices, sort_keys=True, allow_nan=False)
        except (TypeError, ValueError, RecursionError) as error:
            raise UserError(f"options: {error}; use plain JSON values") from None
        if len(chosen) > _MAX_CHOICES_CHARACTERS:
            raise UserError(f"options: over {_MAX_CHOICES_CHARACTERS:,} characters; shorten them")
        return _made(kind, name, chosen)
    if not is_family(origin):
        known = ", ".join([*FAMILIES, *installed(), *(f"{kind}:NAME" for kind in _SHIPPED_KINDS)])
        raise UserError(f"no family {origin!r}; use one of {known}, or a file that ends in .py")
    if (family := find_own_family(origin)).name in FAMILIES:
        raise UserError(f"{family.path}: {family.name} is a built-in family; rename the file")
    return family


@functools.cache
def _made(kind: str, name: str, choices: str) -> Family:
    make_family = find_kind("family", kind, __name__, "make_family", _SHIPPED_KINDS)
    return cast(Family, make_family(name, json.loads(choices)))
