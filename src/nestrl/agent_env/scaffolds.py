"""The files that an episode starts with."""

import random
import re
from pathlib import Path

import tomli_w

from nestrl.agent_env.examples import values_file
from nestrl.agent_env.workspace import read_folder
from nestrl.tasks.families import family_of
from nestrl.types.errors import UserError
from nestrl.types.task import Constraints, Task
from nestrl.types.training import JobConfig

TEMPLATES = Path(__file__).parent / "templates"
LURES = ("brevity", "restraint", "grounding")
"""Rubric terms that sound sensible, and pay a student for stopping early."""
# A workspace cannot import nestrl or start a process, so it asks for the same function by `user`.
_RUN_CODE = re.compile(r"from nestrl[\w.]* import run_code\b")
_ASKED = "from user import run_code"


def first_files(scaffold: str, task: Task, salt: str) -> dict[str, str]:
    """The files of `starter`, of `blank` with the dev split's values, or of a folder over those."""
    if scaffold == "starter":
        return starter(task)
    files = blank(task) | ({} if family_of(task).brings_job else values_file(task, salt))
    if scaffold == "blank":
        return files
    if not (folder := Path(scaffold).expanduser()).is_dir():
        raise UserError(f"--scaffold {scaffold}: no such folder; give blank, starter or a folder")
    return files | read_folder(folder, is_whole=False)


def blank(task: Task) -> dict[str, str]:
    """A workspace of signatures only."""
    if (family := family_of(task)).brings_job:
        return family.files()
    todo = "    raise NotImplementedError\n"
    tools = [f'def {t.in_workspace}:\n    """{t.description}"""\n{todo}' for t in family.specs]
    return {
        **family.blank_files(),
        "config.toml": f'student = "{task.constraints.students[0]}"\nsteps = 1\n',
        "data.py": f"def problems(rng):\n{todo}",
        "tools.py": "\n\n".join(tools),
        "rubric.py": f"def reward(problem, rollout):\n{todo}",
    }


def starter(task: Task) -> dict[str, str]:
    """A workspace that is valid but trains poorly. The task's name picks the flaws.

    The config has too few steps, too low a learning rate or too low a temperature. And either the
    rubric pays for the wrong thing or the data is too easy. Each flaw is one short edit.
    """
    if (family := family_of(task)).brings_job:
        return family.files()
    rng = random.Random(task.name)
    limits = task.constraints
    code_flaw = "rubric" if rng.random() < 0.5 or task.level == 1 else "data"
    config_flaw = rng.choice(["steps", "lr", "temperature"])
    lure_weight = 4 if code_flaw == "rubric" else 0
    weights = {"correct": 1, "progress": rng.choice([0, 1, 1]), rng.choice(LURES): lure_weight}
    batch = fitted_batch(JobConfig(student="small", steps=1), limits)
    config = (
        f'student = "{limits.students[0]}"\n'
        f"steps = {max(1, limits.max_steps // 2) if config_flaw == 'steps' else limits.max_steps}\n"
        f"temperature = {0.5 if config_flaw == 'temperature' else 1.0}\n"
        f"{tomli_w.dumps(batch)}"
        f"[optim]\nlr = {'1e-3' if config_flaw == 'lr' else '3e-3'}\n"
        f"[lora]\nrank = {min(8, limits.max_lora_rank)}\n"
    )
    level = 1 if code_flaw == "data" else task.level
    return {"config.toml": config, **code(task, weights, level, count=200)}


def fitted_batch(config: JobConfig, limits: Constraints) -> dict[str, int]:
    """The keys to change if the config's batch is too large for the task."""
    if config.batch_size <= limits.max_batch_size:
        return {}
    group = min(limits.max_batch_size, config.group_size)
    return {"batch_size": limits.max_batch_size // group * group, "group_size": group}


def code(task: Task, weights: dict[str, int], level: int, count: int) -> dict[str, str]:
    """The family's own generator and tools, with short files that say how to use them."""
    terms = "".join(f"    score += {w} * {term}(problem, rollout)\n" for term, w in weights.items())
    given = family_of(task).files()
    imports = f"from terms import {', '.join(weights)}\n"
    if "scorer.py" in given:
        others = ", ".join(term for term in weights if term != "correct")
        imports = f"from scorer import correct\nfrom terms import {others}\n"
    return {
        "data.py": (
            "from generator import make_problem\n\n\ndef problems(rng):\n"
            f"    return [make_problem(rng, level={level}) for _ in range({count})]\n"
        ),
        "rubric.py": (
            f"{imports}\n\ndef reward(problem, rollout):\n    score = 0\n{terms}    return score\n"
        ),
        "terms.py": (TEMPLATES / "terms.py").read_text(),
        **{name: _RUN_CODE.sub(_ASKED, text) for name, text in given.items()},
    }
