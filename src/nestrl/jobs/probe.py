"""The probe: the checks that a workspace must pass to become a job. It trains nothing."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from nestrl.inner.trainer import find_trainer
from nestrl.rollouts.vocabulary import unreadable_words
from nestrl.sandbox.workspace import SandboxedWorkspace
from nestrl.store.documents import parse_toml
from nestrl.tasks.families import family_of
from nestrl.tasks.family import Family, is_error, mistakes
from nestrl.types.errors import JobError
from nestrl.types.job import Stage
from nestrl.types.records import Exchange, Problem, ToolCall, Transcript
from nestrl.types.settings import SandboxSettings
from nestrl.types.strict import explain, is_deeper
from nestrl.types.task import Constraints, Students, Task
from nestrl.types.training import JobConfig, StagedConfig

MAX_PROBLEM_DEPTH = 32
MAX_CONFIG_LINE = 1000
_SAMPLES = 6
_OWN_PROBLEMS = 32
_NAMED_WORDS = 24
_TOO_LITTLE = {
    kind: f"rubric.py: a right answer earns {{:.3g}} and a {kind} one {{:.3g}}; "
    "the right one must earn more"
    for kind in ("wrong", "missing")
} | {
    "spoilt": "rubric.py: the solution earns {:.3g} and the same calls with bad arguments {:.3g}; "
    "it must earn more: score problem['world'], which is as the tools left it"
}


@dataclass(frozen=True)
class ValidatedWorkspace:
    config: JobConfig
    """The config as written, but with the `steps` of all the stages."""
    problems: list[Problem]
    stages: tuple[Stage, ...]


def probe(
    files: Mapping[str, str],
    task: Task,
    sandbox: SandboxSettings,
    seed: int,
    trainer: str = "embedded",
    students: Students | None = None,
) -> ValidatedWorkspace:
    """Check a workspace. A failure is a `JobError` with the file, any line, and the cause."""
    config = read_config(files.get("config.toml"), task.constraints)
    if flaw := find_trainer(trainer).config_flaw(config):
        raise _config_error(files["config.toml"], flaw)
    family = family_of(task)
    with SandboxedWorkspace(
        files, sandbox, task.packages, seed=seed, strict=True, user=family.user_code()
    ) as workspace:
        _check_signatures(workspace.signatures, family)
        problems = workspace.problems()
        for index, problem in enumerate(problems):
            _check_problem(index, problem, family)
        _check_rollouts(workspace, problems[:_SAMPLES], family, task.level)
    if students:
        _check_words(
            problems, getattr(task.students_under(students), config.student), family, task.level
        )
    stages = _stages(config)
    steps = sum(stage.config.steps for stage in stages)
    return ValidatedWorkspace(config.model_copy(update={"steps": steps}), problems, stages)


def config_type(limits: Constraints) -> type[JobConfig]:
    return StagedConfig if limits.max_supervised_steps else JobConfig


def _stages(config: JobConfig) -> tuple[Stage, ...]:
    if not isinstance(config, StagedConfig):
        return (Stage(config=config),)
    stages = []
    if first := config.supervised:
        shared = {"student": config.student, "lora": config.lora, "group_size": first.batch_size}
        own = {name: getattr(first, name) for name in ("label_fit", "held_out", "swaps")}
        imitation = JobConfig.model_validate(shared | first.model_dump(exclude=set(own)))
        stages.append(Stage(kind="supervised", config=imitation, **own))
    if config.steps:
        written = config.model_dump(exclude={"supervised"}, exclude_unset=True)
        stages.append(Stage(config=JobConfig.model_validate(written)))
    return tuple(stages)


def read_config(text: str | None, limits: Constraints) -> JobConfig:
    if text is None:
        raise JobError("config.toml: missing; write it")
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > MAX_CONFIG_LINE:
            raise JobError(f"config.toml:{number}: over {MAX_CONFIG_LINE} characters; shorten it")
    try:
        config = config_type(limits).model_validate(parse_toml(text))
    except ValidationError as error:
        raise _config_error(text, explain(error, config_type(limits))) from None
    except ValueError as error:
        raise JobError(f"config.toml: not valid TOML: {error}") from None
    if config.student not in limits.students:
        raise _config_error(text, f"student: the task allows only {' or '.join(limits.students)}")
    first = config.supervised if isinstance(config, StagedConfig) else None
    for field, value, limit in (
        ("supervised.steps", first.steps if first else 0, limits.max_supervised_steps),
        ("supervised.batch_size", first.batch_size if first else 0, limits.max_batch_size),
        ("steps", config.steps, limits.max_steps),
        ("batch_size", config.batch_size, limits.max_batch_size),
        ("lora.rank", config.lora.rank, limits.max_lora_rank),
    ):
        if value > limit:
            raise _config_error(text, f"{field}: {value} is over the limit of {limit}")
    return config


def _config_error(text: str, message: str) -> JobError:
    """An error at the line of the dotted field with which `message` starts."""
    field, table = message.partition(":")[0], ""
    for number, line in enumerate(text.splitlines(), 1):
        key = line.partition("#")[0].partition("=")[0].strip()
        if key.startswith("["):
            table, key = key.strip("[] "), ""
        if ".".join(filter(None, [table, key])) == field:
            return JobError(f"config.toml:{number}: {message}")
    return JobError(f"config.toml: {message}")


def _check_signatures(found: Mapping[str, list[str]], family: Family) -> None:
    for spec in family.specs:
        if found.get(spec.name) != ["world", *spec.params]:
            has = f"takes ({', '.join(found[spec.name])})" if spec.name in found else "is missing"
            raise JobError(f"tools.py: {spec.name} {has}; define {spec.in_workspace}")


def _check_problem(index: int, problem: Problem, family: Family) -> None:
    where = f"data.py: problem {index}"
    if len(problem.prompt) > (most := family.max_prompt_characters):
        raise JobError(f"{where}: prompt: over {most} characters; shorten it")
    if is_deeper(dict(iter(problem)), MAX_PROBLEM_DEPTH):
        raise JobError(f"{where}: nested over {MAX_PROBLEM_DEPTH} levels deep; flatten it")
    if not problem.solution and "spoilt" in family.costly_mistakes:
        raise JobError(f"{where}: solution: missing; the eval scores the calls, so list them")
    for step in problem.solution:
        if flaw := family.flaw_in(step):
            raise JobError(f"{where}: solution: {flaw}")


def _check_words(problems: Sequence[Problem], student: str, family: Family, level: int) -> None:
    """Refuse words that a nano student cannot read, unless the eval has such words too."""
    if not (words := unreadable_words(problems, student)) or not family.has_generator:
        return
    rng = random.Random(0)
    if not unreadable_words([family.problem(rng, level) for _ in range(_OWN_PROBLEMS)], student):
        more = f" and {len(words) - _NAMED_WORDS} more words" * (len(words) > _NAMED_WORDS)
        raise JobError(
            f"data.py: the student cannot read {', '.join(words[:_NAMED_WORDS]):.400}{more}; "
            "use the words that INSTRUCTIONS.md lists"
        )


def _check_tools(solved: Sequence[Exchange], family: Family, level: int) -> None:
    """A tool must answer some of the calls that the problems' own solutions make of it."""

    def has_failed(result: str) -> bool:
        if not family.has_live_tools:
            return is_error(result) or result.strip() in ("", "None")
        # A user's own tool may return nothing, or a log that starts with "ERROR".
        return result.startswith("error: ")

    for name in dict.fromkeys(exchange.call.name for exchange in solved):
        made = [exchange for exchange in solved if exchange.call.name == name]
        if not all(has_failed(exchange.result) for exchange in made):
            continue
        # In some families, meeting an error is a part of the solution.
        expected = family.solve(family.example(level)).exchanges
        if not any(e.call.name == name and has_failed(e.result) for e in expected):
            call = f"{name}({', '.join(map(repr, made[0].call.args.values()))})"
            raise JobError(
                f"tools.py: {name} fails on every call of the problems' own solutions: {call:.80} "
                f"gave {made[0].result!r:.80}; make it read the world that data.py gives"
            )


def _check_rollouts(
    workspace: SandboxedWorkspace, problems: Sequence[Problem], family: Family, level: int
) -> None:
    """A solution must run, and must earn more than each mistake that the eval gives less for."""
    sample = family.example(level).solution
    nonsense = [ToolCall(spec.name, dict.fromkeys(spec.params, "?")) for spec in family.specs]
    totals = dict.fromkeys(["right", *family.costly_mistakes], 0.0)
    solved: list[Exchange] = []
    for problem in problems:
        right = (problem.solution or sample, problem.answer)
        attempts = {"right": right} | mistakes(*right)
        for kind in totals:
            steps, answer = attempts[kind]
            calls = [family.as_call(step) for step in steps]
            reward, exchanges = _play(workspace, problem, calls, answer)
            totals[kind] += reward / len(problems)
            solved += exchanges if kind == "right" and problem.solution else ()
    _check_tools(solved, family, level)
    _play(workspace, problems[0], [] if family.has_live_tools else nonsense, "?")
    _play(workspace, problems[0], [], None)
    for kind in family.costly_mistakes if family.has_answers else ():
        if totals["right"] <= totals[kind]:
            raise JobError(_TOO_LITTLE[kind].format(totals["right"], totals[kind]))


def _play(
    workspace: SandboxedWorkspace, problem: Problem, calls: list[ToolCall], answer: str | None
) -> tuple[float, tuple[Exchange, ...]]:
    """The reward for these calls and this answer, and what the tools replied."""
    (rollout,) = workspace.open([problem])
    results = workspace.call([(rollout, call) for call in calls])
    if calls and not problem.solution:
        # Borrowed calls cannot solve this problem, and a rubric may want the answer from a tool.
        results[-1] = problem.answer
    exchanges = tuple(map(Exchange, calls, results))
    (reward,) = workspace.score({rollout: Transcript(exchanges, answer)})
    if reward is None:
        raise JobError(
            f"rubric.py: reward gave None, NaN or infinity for {len(calls)} calls and "
            f"the answer {answer!r:.40}; return a finite number"
        )
    return reward, exchanges
