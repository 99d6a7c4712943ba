"""An episode, read back from its folder."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from nestrl.store.formats import as_record, read_record, read_stored_lines
from nestrl.store.home import Home
from nestrl.store.profiles import load_settings
from nestrl.store.trust import require_trust
from nestrl.types.errors import UserError
from nestrl.types.records import Message, Turn
from nestrl.types.results import EpisodeResult
from nestrl.types.settings import Settings
from nestrl.types.task import Task

TRAJECTORY = "trajectory.jsonl"
FIRST_FILES = "first_files.json"
SCORES = "scores.json"
_ASKED_AGAIN = {"sandbox.enabled": True, "budget_usd": None}
_CURE = "restore the episode's folder from a copy, or move it away"


class Manifest(BaseModel):
    """What an episode was played with."""

    agent: str
    scaffold: str | None
    """The first files, or None if the episode began with a given workspace."""
    seeds: dict[Literal["run", "job"], int]
    task: Task
    settings: Settings


class _Said(BaseModel):
    said: Turn


class _Heard(BaseModel):
    heard: Message


@dataclass(frozen=True)
class SavedEpisode:
    """An episode that has ended."""

    folder: Path
    manifest: Manifest
    result: EpisodeResult

    @classmethod
    def at(cls, folder: Path) -> "SavedEpisode":
        if not (folder / TRAJECTORY).is_file():
            inner = next(folder.glob(f"episodes/**/{TRAJECTORY}"), None)
            such = f", such as {inner.parent}" if inner else ""
            raise UserError(f"{folder}: no {TRAJECTORY}; give the folder of one episode{such}")
        for name in ("manifest.json", "result.json"):
            if not (folder / name).is_file():
                raise UserError(f"{folder}: no {name}; give an episode that has ended")
        manifest = read_record(folder / "manifest.json", Manifest, _CURE)
        return cls(folder, manifest, read_record(folder / "result.json", EpisodeResult, _CURE))

    @property
    def settings(self) -> Settings:
        """Its settings, less the consents that held for one command: no sandbox, and a budget."""
        return load_settings(self.manifest.settings, _ASKED_AGAIN)

    def require_trust(
        self, home: Home, settings: Settings, trust: bool, task: Task | None = None
    ) -> None:
        """Refuse to run a foreign episode's choices, unless `task` or `settings` replace them."""
        its_task = None if task else self.manifest.task
        require_trust(home.root, self.folder, its_task, trust, self.manifest.settings, settings)

    def conversation(self) -> list[Message | Turn]:
        return read_conversation(self.folder)


def read_conversation(folder: Path) -> list[Message | Turn]:
    """Read an episode's messages and turns, as far as it has got."""
    path = folder / TRAJECTORY
    return [
        as_record({"said": line}, path, _Said, _CURE).said
        if line.get("role") == "assistant"
        else as_record({"heard": line}, path, _Heard, _CURE).heard
        for line in read_stored_lines(path, _CURE)
    ]


def episode_in(folder: Path) -> SavedEpisode | None:
    return SavedEpisode.at(folder) if (folder / TRAJECTORY).exists() else None
