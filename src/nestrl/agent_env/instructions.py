"""What the agent is told: its opening messages, and `INSTRUCTIONS.md`."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, get_args

import jinja2
from pydantic import BaseModel

from nestrl.agent_env.examples import as_calls, as_example, in_order
from nestrl.agent_env.reward import uplift_weight
from nestrl.agent_env.scaffolds import TEMPLATES
from nestrl.inner.trainer import find_trainer
from nestrl.jobs.probe import config_type
from nestrl.rollouts.vocabulary import readable_words
from nestrl.store.documents import read_user_text
from nestrl.store.models import parameter_count
from nestrl.tasks.families import family_of
from nestrl.tasks.family import Family
from nestrl.types.records import Exchange, Message, Problem
from nestrl.types.settings import Settings
from nestrl.types.task import Task

_SYSTEM = (
    "You write a reinforcement-learning job that trains a small student model. "
    "INSTRUCTIONS.md has the rules. Edit the workspace with the tools, then call submit_job."
)
_EXAMPLES = 3
NUDGE = Message("user", "Call a tool. When the job is ready, call submit_job.")


def opening(task: Task) -> list[Message]:
    """The first messages. They are short, since a local agent pays for every token."""
    limits = task.constraints
    brief = (
        f"Task {task.name}, level {task.level}. {task.description}\n"
        f"Limits: student {' or '.join(limits.students)}, steps {limits.max_steps}, "
        f"batch_size {limits.max_batch_size}, rank {limits.max_lora_rank}, "
        f"work {limits.allowance:.2g}."
    )
    if limits.max_experiments:
        brief += f" You may first run {limits.max_experiments} experiments, and submit one of them."
    return [Message("system", _SYSTEM), Message("user", brief)]


def instructions(task: Task, settings: Settings, salt: str) -> str:
    usual, own = _usual_instructions(task, settings, salt), settings.episode.instructions
    return read_user_text(Path(own).expanduser()).replace("{default}", usual) if own else usual


def _usual_instructions(task: Task, settings: Settings, salt: str) -> str:
    family = family_of(task)
    guide = family.guide(task.level)
    varied, rest = in_order(task, salt)
    dev = [*varied, *rest][: max(_EXAMPLES, len(varied))]
    names = _names(task, settings)
    vocabularies = [words for name in names.values() if (words := readable_words(name))]
    return load_template(TEMPLATES / "INSTRUCTIONS.md.j2").render(
        task=task,
        family=family,
        max_attempts=settings.episode.max_attempts,
        uplift_percent=round(100 * uplift_weight(settings.reward)),
        names=names,
        students=describe_students(task, settings),
        words=sorted(frozenset.intersection(*vocabularies)) if vocabularies else [],
        guide=guide,
        examples=[as_example(family, problem) for problem in dev],
        errors="" if guide else as_calls(_errors(family, dev[0])),
        trainer_note=find_trainer(settings.trainer).note,
        surface=_surface(config_type(task.constraints), ""),
    )


def describe_students(task: Task, settings: Settings) -> dict[str, str]:
    def about(name: str) -> str:
        count = parameter_count(name)
        size = f"{count / 1e6:.{3 if count < 1e9 else 6}g}M parameters" if count else "size unknown"
        return f"{size}, reads {'few words' if readable_words(name) else 'any text'}"

    return {size: about(name) for size, name in _names(task, settings).items()}


def _names(task: Task, settings: Settings) -> dict[str, str]:
    students = task.students_under(settings.students)
    return {size: getattr(students, size) for size in task.constraints.students}


@functools.cache
def load_template(path: Path, **filters: Callable[[Any], str]) -> jinja2.Template:
    """One of nestrl's own Jinja templates, in which a missing variable is an error."""
    jinja = jinja2.Environment(
        loader=jinja2.FileSystemLoader(path.parent),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    jinja.filters |= filters
    return jinja.get_template(path.name)


def _errors(family: Family, problem: Problem) -> Iterator[Exchange]:
    """What each tool replies when each of its arguments is spoilt in turn."""
    for at in {step[0]: at for at, step in enumerate(problem.solution)}.values():
        before, step = problem.solution[:at], problem.solution[at]
        for place in range(1, len(step)):
            spoilt = [*step[:place], "nonsense", *step[place + 1 :]]
            yield family.play(problem, [*before, spoilt])[1].exchanges[-1]


def _surface(
    model: type[BaseModel], prefix: str, defaults: object = None
) -> Iterator[tuple[str, str, str]]:
    """Key, default and meaning of each setting, from the schema that checks them."""
    for name, field in sorted(model.model_fields.items(), key=lambda f: not f[1].is_required()):
        if isinstance(field.default, BaseModel):
            yield from _surface(type(field.default), f"{prefix}{name}.", field.default)
            continue
        if tables := [kind for kind in get_args(field.annotation) if hasattr(kind, "model_fields")]:
            yield from _surface(tables[0], f"{prefix}{name}.")
            continue
        meaning = " ".join((field.description or "").split())
        if choices := get_args(field.annotation):
            meaning += f" One of {', '.join(choices)}."
        default = "required" if field.is_required() else getattr(defaults, name, field.default)
        yield prefix + name, str(default), meaning
