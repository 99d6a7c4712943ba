"""Train an agent to train models. `__all__` is the public API; the rest is internal."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from nestrl.api.research import baselines, episode, evaluate, job, noise, replay, train
    from nestrl.api.tuning import tune
    from nestrl.evaluation.compare import compare
    from nestrl.evaluation.table import episodes
    from nestrl.sandbox.student_code import run_code
    from nestrl.serving.export import Exported, export
    from nestrl.serving.predict import Predicted, predict
    from nestrl.store.profiles import load_settings
    from nestrl.types.errors import Fault, NestrlError, UserError
    from nestrl.types.results import (
        Comparison,
        EpisodeResult,
        Evaluation,
        Noise,
        Replay,
        TrainResult,
    )
    from nestrl.types.settings import Settings
    from nestrl.types.tuning import TuneResult
    from nestrl.viewer.page import Report, write_report

__all__ = [
    "Comparison",
    "EpisodeResult",
    "Evaluation",
    "Exported",
    "Fault",
    "NestrlError",
    "Noise",
    "Predicted",
    "Replay",
    "Report",
    "Settings",
    "TrainResult",
    "TuneResult",
    "UserError",
    "baselines",
    "compare",
    "episode",
    "episodes",
    "evaluate",
    "export",
    "job",
    "load_settings",
    "noise",
    "predict",
    "replay",
    "run_code",
    "train",
    "tune",
    "write_report",
]

_MODULES = (
    "types.errors",
    "types.settings",
    "types.results",
    "types.tuning",
    "store.profiles",
    "sandbox.student_code",
    "evaluation.compare",
    "evaluation.table",
    "api.research",
    "api.tuning",
    "viewer.page",
    "serving.predict",
    "serving.export",
)


def __getattr__(name: str) -> Any:
    """Lazy, lightest module first, so that `import nestrl` costs nothing."""
    for module in _MODULES if name in __all__ else ():
        if found := getattr(import_module(f"nestrl.{module}"), name, None):
            return found
    raise AttributeError(f"module 'nestrl' has no attribute {name!r}")
