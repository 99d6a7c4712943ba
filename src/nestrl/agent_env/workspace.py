"""The workspace while the agent edits it. It is held in memory, so no path can reach the disk."""

import posixpath
import re
from collections.abc import Mapping
from pathlib import Path

from nestrl.store.documents import read_user_text
from nestrl.store.files import new_folder
from nestrl.tasks.family import MAX_FILE_CHARACTERS
from nestrl.types.errors import UserError

MAX_FILES = 64
MAX_TOTAL_CHARACTERS = 4_000_000
_PATH = re.compile(r"(\w[\w.-]{0,63}/){0,3}\w[\w.-]{0,63}", re.ASCII)
_TEXT_SUFFIXES = {".py", ".toml", ".md", ".txt", ".json", ".jsonl", ".csv", ".tsv"}


class Refused(Exception):
    """A tool's refusal of a call. The agent is told why, and goes on."""


class Workspace:
    """The files of one episode, under the limits on their names and sizes."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self._start = dict(files)
        self.files = dict(files)

    @property
    def changed(self) -> dict[str, str]:
        """The first text of each file that has changed. A new file's is empty."""
        names = [name for name, text in sorted(self.files.items()) if text != self._start.get(name)]
        return {name: self._start.get(name, "") for name in names}

    def read(self, path: str) -> str:
        name = plain_name(path)
        if name not in self.files:
            raise Refused(f"no file {name}")
        return self.files[name]

    def write(self, path: str, content: str) -> None:
        name = plain_name(path)
        after = self.files | {name: content}
        # Letter case is ignored, as some disks ignore it.
        ours = f"{name.lower()}/"
        for other in self.files.keys() - {name}:
            if ours.startswith(f"{other.lower()}/") or f"{other.lower()}/".startswith(ours):
                raise Refused(f"{name} clashes with {other}")
        if len(content) > MAX_FILE_CHARACTERS:
            raise Refused(f"a file holds at most {MAX_FILE_CHARACTERS:,} characters")
        if len(after) > MAX_FILES or sum(map(len, after.values())) > MAX_TOTAL_CHARACTERS:
            raise Refused(
                f"a workspace holds at most {MAX_FILES} files "
                f"and {MAX_TOTAL_CHARACTERS:,} characters"
            )
        self.files = after

    def edit(self, path: str, old: str, new: str) -> None:
        text = self.read(path)
        if (count := text.count(old)) != 1:
            raise Refused(f"the old text occurs {count} times; it must occur once")
        self.write(path, text.replace(old, new))

    def save(self, folder: Path) -> None:
        with new_folder(folder) as scratch:
            for name, text in self.files.items():
                (scratch / name).parent.mkdir(parents=True, exist_ok=True)
                (scratch / name).write_bytes(text.encode())


def read_folder(folder: Path, is_whole: bool = True) -> dict[str, str]:
    """Read a user's workspace: its code and text data, without hidden files."""
    if is_whole and not (folder / "config.toml").is_file():
        raise UserError(f"{folder}: no config.toml; give a workspace, such as a run's workspace/")
    workspace = Workspace({})
    for path in (p for depth in range(4) for p in sorted(folder.glob("[!.]*/" * depth + "[!.]*"))):
        if path.suffix.lower() in _TEXT_SUFFIXES and path.is_file():
            if not path.resolve().is_relative_to(folder.resolve()):
                raise UserError(f"{path}: a link out of the workspace; copy the file in")
            try:
                workspace.write(path.relative_to(folder).as_posix(), read_user_text(path))
            except Refused as refusal:
                raise UserError(f"{path}: {refusal}") from None
    return workspace.files


def plain_name(path: str) -> str:
    """Return the name of the file at `path`, unless that leads out of the workspace."""
    name = posixpath.normpath(path.strip())
    if not _PATH.fullmatch(name):
        raise Refused("give a plain path inside the workspace, such as data.py")
    return name
