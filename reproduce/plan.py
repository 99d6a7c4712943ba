"""How large the experiment is, and what its runs are called."""

from dataclasses import dataclass
from pathlib import Path

from nestrl.agent_env.saved import SavedEpisode
from nestrl.store.formats import read_record
from nestrl.store.home import Home
from nestrl.store.profiles import load_settings
from nestrl.tasks.families import FAMILIES
from nestrl.types.results import Evaluation
from nestrl.types.settings import Settings

ABLATION = "ablation"
EXPLORED, REPLAYED, FINISHED = "explored", "replayed", "finished"
"""The first seed's run on real students, and the adapters that replaying and distilling give."""


@dataclass(frozen=True)
class Plan:
    home: Home
    settings: Settings
    seeds: range
    unseen: str = "generated:200-299"
    with_retry: str = "generated:900-929"
    last_stage: str = str(Path(__file__).with_name("real.toml"))
    real_profile: str = "cpu"
    real_training: str = "generated:2003-2008"
    real_tasks: tuple[str, ...] = ("generated:200-207", *FAMILIES)

    @property
    def search_file(self) -> Path:
        return self.home.root / "search.json"

    def settings_of(self, seed: int) -> Settings:
        return load_settings(self.settings, {"seed": seed})

    def has_ended(self, name: str) -> bool:
        return (self.home.run(name) / "result.json").is_file()

    def evaluation(self, name: str) -> Evaluation:
        return read_record(self.home.run(name) / "result.json", Evaluation, "delete its folder")

    def episodes(self, name: str) -> list[SavedEpisode]:
        """An evaluation's episodes, in the order of its tasks."""
        return [
            SavedEpisode.at(folder)
            for folder in sorted(self.home.run(name).glob("episodes/[0-9]*"))
        ]


def run_name(seed: int) -> str:
    return f"seed{seed}"
