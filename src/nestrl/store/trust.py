"""Which run folders are the user's own, and what any other may not choose unasked.

A manifest names Python files, addresses and compute. The home lists the hash of each manifest
that it wrote, so a run stays its own when it is renamed or copied, and no folder can claim to be.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import get_args

from nestrl.store.files import append_line, checksum, read_lines, write_text
from nestrl.store.models import needs_download
from nestrl.store.profiles import flattened
from nestrl.types.errors import UserError
from nestrl.types.settings import Scaffold, Settings, own_methods
from nestrl.types.task import Task

REGISTER = ".own-runs.jsonl"
_REACHING_OUT = """reward.function compute trainer outer.trainer outer.tasks prime_rl.venv
    ray.address runpod.image runpod.python runpod.url episode.instructions""".split()
_MODELS = ("agent.model", "students.small", "students.large")


def start_register(home: Path) -> None:
    lines = (f'{{"manifest": "{found}"}}\n' for found in sorted(_own_manifests(home)))
    write_text(home / REGISTER, "".join(lines))


def register(home: Path, run: Path) -> None:
    append_line(home / REGISTER, {"manifest": checksum(run / "manifest.json")})


def is_own(home: Path, run: Path) -> bool:
    """Whether `home` wrote the run's manifest, as it is now."""
    manifest = run / "manifest.json"
    return manifest.is_file() and checksum(manifest) in _own_manifests(Path(home).expanduser())


def require_trust(
    home: Path,
    run: Path,
    task: Task | None,
    trust: bool,
    stored: Settings | None = None,
    used: Settings | None = None,
    model: str | None = None,
) -> None:
    """Refuse a foreign run's task, `model` to download, or `stored` settings that are `used`."""
    if trust or is_own(home, run):
        return
    named = [*(task.named_code if task else ()), *_inherited(stored, used)]
    models = [model, *(dict(task.students).values() if task and task.students else ())]
    named += [name for name in models if name and needs_download(name)]
    if named:
        raise UserError(
            f"{run} comes from another home or was edited, and names {', '.join(named):.600}; "
            "these would run or connect as you, so check them, then give --trust"
        )


def _inherited(stored: Settings | None, used: Settings | None) -> Iterator[str]:
    """The settings that reach out, where the value to be used is the stored run's choice."""
    if stored and used:
        theirs, now, default = (dict(flattened(s.model_dump())) for s in (stored, used, Settings()))
        is_folder = used.episode.scaffold not in get_args(Scaffold)
        own = [*own_methods(used), *["episode.scaffold"] * is_folder]
        for key in *_REACHING_OUT, *own, *(key for key in _MODELS if needs_download(now[key])):
            if theirs[key] == now[key] != default[key]:
                yield f"{key} = {now[key]}"


def _own_manifests(home: Path) -> set[str]:
    if (home / REGISTER).exists():
        return {line["manifest"] for line in read_lines(home / REGISTER)}
    # A home that has run jobs and has no register is from before there was one.
    found = home.glob("*/**/manifest.json") if (home / "baselines").is_dir() else ()
    return {checksum(manifest) for manifest in found}
