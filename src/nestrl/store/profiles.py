"""Settings from a profile, with `--set` laid over it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from nestrl.store.documents import merged, parse_toml, read_document
from nestrl.store.user_module import reference_to
from nestrl.types.errors import UserError
from nestrl.types.settings import Settings
from nestrl.types.strict import MAX_DEPTH, TOO_DEEP, storable, validated

_PROFILES = Path(__file__).parents[1] / "profiles"
_MAX_EXTENDS = 8


def load_settings(
    profile: str | Path | Settings = "nano", overrides: Mapping[str, Any] | None = None
) -> Settings:
    """A built-in profile, a file that extends one, or earlier settings, with dotted overrides.

    A setting that takes `FILE.py:FUNC` also takes a callable.
    """
    start = profile if isinstance(profile, Settings) else with_profile(Settings(), profile)
    values = start.model_dump()
    for key, value in (overrides or {}).items():
        if key == "profile":
            raise UserError("setting: profile: choose it with --profile")
        if key.count(".") >= MAX_DEPTH:
            raise UserError(f"setting: {key:.40}...: {TOO_DEEP}")
        value = reference_to(value) if callable(value) else value
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merged(values, value)
    return validated(Settings, values, "setting: ")


def with_profile(base: Settings, profile: str | Path) -> Settings:
    """`base` with whatever the profile sets."""
    values = merged(base.model_dump(), _read_profile(str(profile), Path(), 0))
    settings = validated(Settings, values, f"{profile}: ")
    if base.sandbox.enabled and not settings.sandbox.enabled:
        raise UserError(f"{profile}: sandbox.enabled: a file cannot turn it off; use --no-sandbox")
    return settings


def parse_assignments(assignments: Sequence[str]) -> dict[str, Any]:
    """`KEY=VALUE` pairs. A value is TOML or `null`, and otherwise plain text."""
    overrides: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals or not key:
            raise UserError(f"--set {assignment}: write KEY=VALUE, such as reward.speed=0")
        try:
            storable(assignment)
        except ValueError as error:
            raise UserError(f"--set {key:.40}: {error}") from None
        try:
            overrides[key] = None if text == "null" else parse_toml(f"v = {text}")["v"]
        except ValueError:
            overrides[key] = text
    return overrides


def flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _read_profile(name: str, beside: Path, depth: int) -> dict[str, Any]:
    built_in = {path.stem: path for path in sorted(_PROFILES.glob("*.toml"))}
    path = built_in.get(name, beside / name)
    if not os.path.isfile(path):  # noqa: PTH113  (Path's own raises if the name is too long)
        raise UserError(f"no profile {name!r}; use {', '.join(built_in)} or a TOML file")
    if depth > _MAX_EXTENDS:
        raise UserError(f"{path}: extends: goes in a circle or over {_MAX_EXTENDS} files deep")
    values = read_document(path)
    if "profile" in values and name not in built_in:
        raise UserError(f'{path}: profile: write extends = "{values["profile"]}" instead')
    if name == "nano":
        return values
    base = _read_profile(str(values.pop("extends", "nano")), path.parent, depth + 1)
    return merged(base, values)
