"""The few-shot student, which is one of the tuned student's rivals, and the verdict."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice, zip_longest

from nestrl.rollouts.prompt_format import PromptFormat, answer_call, as_lines
from nestrl.rollouts.students import check_student
from nestrl.rollouts.tokenizer import load_tokenizer
from nestrl.tasks.families import rows_family
from nestrl.types.records import Problem, Transcript
from nestrl.types.task import Task
from nestrl.types.tuning import TuneResult

_MAX_SHOTS = 20
_SHOT_CHARACTERS = 3000


def few_shot_task(task: Task, student: str) -> Task:
    """The same task, with as many solved rows in every prompt as fit. The answers take turns."""
    assert task.rows is not None
    family, by_answer = rows_family(task.rows), defaultdict(list)
    for problem in family.stored_problems("train"):
        if getattr(problem, "imitate", True):
            by_answer[problem.answer].append(problem)
    in_turn = (problem for turn in zip_longest(*by_answer.values()) for problem in turn if problem)
    prompt_format = PromptFormat.of(family, task.level, student)
    sealed = family.stored_problems("sealed")
    longest = max(len(prompt_format.opening(p.prompt, p.conversation)) for p in sealed)
    room = check_student(student) - longest - prompt_format.max_turn_tokens
    shots: list[tuple[str, str]] = []
    fitting = task
    for problem in islice(in_turn, _MAX_SHOTS):
        shots += _messages(problem, family.solve(problem), prompt_format, student)
        rows = task.rows.model_copy(update={"shots": tuple(shots)})
        opening = PromptFormat.of(rows_family(rows), task.level, student).opening("")
        if len(opening) - len(prompt_format.opening("")) > room:
            break
        fitting = task.model_copy(update={"rows": rows})
        if sum(len(text) for _, text in shots) > _SHOT_CHARACTERS:
            break
    return fitting


def _messages(
    problem: Problem, solved: Transcript, prompt_format: PromptFormat, student: str
) -> Iterator[tuple[str, str]]:
    syntax, decode = prompt_format.syntax, load_tokenizer(student).decode
    yield "user", problem.prompt
    if prompt_format.replies or syntax.name == "lines":
        yield "assistant", problem.answer if prompt_format.replies else as_lines(solved)
        return
    for step in solved.exchanges:
        yield "assistant", decode(syntax.write(step.call))
        yield "user", f"<tool_response>\n{step.result}\n</tool_response>"
    yield "assistant", decode(syntax.write(answer_call(solved.answer)))


def verdict(result: TuneResult) -> str | None:
    if result.post is None or result.post_ci is None:
        return None
    post, (low, _) = result.post, result.post_ci
    name, best = max(result.rivals().items(), key=lambda rival: rival[1])
    figures = f"{best:.3f} against the tuned student's {post:.3f}"
    if best == post == 0:
        return "Nothing scores above 0. See in errors.csv whether the scorer is too strict."
    if best > post:
        return f"The simpler choice wins: {name} scores {figures}."
    if best == post:
        return f"The simpler choice is as good: {name} also scores {best:.3f}."
    if best >= low:
        return f"The tuned student leads, but {name} is within its interval: {figures}."
    return f"The tuned student wins. Next is {name}: {figures}."
