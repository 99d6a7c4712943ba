"""The built-in families, and how any family is found."""

from pathlib import Path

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
from nestrl.tasks.outside.catalog import find_outside_family, is_outside
from nestrl.tasks.own_family import find_own_family, installed, is_file_name
from nestrl.types.errors import UserError

_MODULES = (calc_chain, persona_lookup, basket_total, treasure_trail, room_booking, triage)
CORE: dict[str, Family] = {module.FAMILY.name: module.FAMILY for module in _MODULES}
"""The families of the shipped weights, and of `train` and `pretrain` unless they name others."""
FAMILIES = CORE | {module.FAMILY.name: module.FAMILY for module in (orders, code_fix)}


def family_name(reference: str) -> str:
    """From a task's `family` alone, since the file or library behind it may have changed."""
    origin = reference.rpartition("#")[0] or reference
    if is_outside(reference):
        return origin.partition("{")[0]
    return Path(origin).stem if is_file_name(origin) else origin


def find_family(name: str) -> Family:
    """A built-in family, another library's, or the user's own by path or entry point."""
    if name in FAMILIES:
        return FAMILIES[name]
    if is_outside(name):
        return find_outside_family(name)
    family = find_own_family(name)
    if family is None:
        known = ", ".join([*FAMILIES, *installed()])
        raise UserError(
            f"no family {name!r}; use one of {known}, reasoning_gym:NAME, verifiers:NAME, "
            "or a file that ends in .py"
        )
    if family.name in FAMILIES:
        raise UserError(f"{family.path}: {family.name} is a built-in family; rename the file")
    return family
