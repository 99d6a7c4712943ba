"""A home's episodes as flat rows, for pandas."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from nestrl.agent_env.saved import TRAJECTORY, SavedEpisode
from nestrl.jobs.probe import read_config
from nestrl.store.profiles import flattened
from nestrl.types.errors import JobError, UserError
from nestrl.types.results import Scores

_NESTED = {"experiments", "changed_files", "curve", "notes", "sealed"}
_DEPTHS = ("*", "*/episodes/*", "*/episodes/*/*")


def episodes(home: str | Path = "runs") -> list[dict[str, Any]]:
    """A row for each episode that has ended, as in `pandas.DataFrame(nestrl.episodes())`.

    `home` may also be one run's folder. The job's settings are under `config.`, with their
    defaults, and are missing where the agent submitted no valid job. `post` is None where no
    student trained; `evaluate` counts those episodes at `best_pre`.
    """
    if not (root := Path(home).expanduser().resolve()).is_dir():
        raise UserError(f"{home}: no such folder; give a home or a run")
    is_run = (root / "manifest.json").is_file()
    base = root.parent if is_run else root
    found = (path.parent for depth in _DEPTHS for path in base.glob(f"{depth}/{TRAJECTORY}"))
    ended = [f for f in found if f.is_relative_to(root) and (f / "result.json").is_file()]
    return [_row(SavedEpisode.at(f), f.relative_to(base).parts[0]) for f in sorted(ended)]


def _row(saved: SavedEpisode, run: str) -> dict[str, Any]:
    manifest, result = saved.manifest, saved.result
    row = {
        "run": run,
        "agent": manifest.agent,
        "family": manifest.task.family,
        "seed": manifest.seeds["run"],
        "job_seed": manifest.seeds["job"],
        **result.model_dump(mode="json", exclude=_NESTED),
        "run_dir": str(saved.folder),
        **{f"sealed_{name}": value for name, value in result.sealed or Scores()},
    }
    if result.student is None:
        return row
    with suppress(JobError, OSError):
        text = (saved.folder / "workspace/config.toml").read_text("utf-8")
        config = read_config(text, manifest.task.constraints).model_dump()
        row |= dict(flattened(config, "config."))
    return row
