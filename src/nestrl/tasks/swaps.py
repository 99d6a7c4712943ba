"""Data augmentation for answers that copy from their input: rows trade the copied values.

From a few hundred rows a student would learn the values by heart, and not where to find them.
"""

import random
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from nestrl.tasks.calls import as_json, call_text
from nestrl.tasks.scorers import CALL_START, as_calls, as_object
from nestrl.types.records import Json, Problem

_NEARLY_ALWAYS = 0.8


class Swaps:
    """The values of each field that is nearly always a copy of the input's words."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        copied: dict[str, list[bool]] = defaultdict(list)
        for problem in problems:
            for _, fields in _objects(problem):
                for name, value in fields.items():
                    copied[name].append(_is_copied(value, problem))
        self._fields = {n for n, all_ in copied.items() if sum(all_) >= _NEARLY_ALWAYS * len(all_)}
        self._values: dict[tuple[str, str], list[str]] = defaultdict(list)
        for problem in problems:
            for pool, value in self._copies(problem):
                self._values[pool].append(value)

    def variant(self, problem: Problem, share: float, rng: random.Random) -> Problem:
        """The problem with about `share` of its copied values replaced, wherever they stand."""
        copies = list(self._copies(problem))
        taken = [value.lower() for _, value in copies]
        swaps = {}
        for pool, old in copies:
            new = rng.choice(self._values[pool])
            # Where one value is a part of another, the text does not say which it mentions.
            is_alone = sum(old.lower() in other or other in old.lower() for other in taken) == 1
            if rng.random() < share and is_alone and new.lower() not in _text(problem).lower():
                swaps[old] = new
        return _swapped(problem, swaps) if swaps else problem

    def _copies(self, problem: Problem) -> Iterator[tuple[tuple[str, str], str]]:
        for function, fields in _objects(problem):
            # What the input does not spell out may follow from this value, so it must be the same.
            others = {k: v for k, v in fields.items() if not _is_mentioned(str(v), problem)}
            for name, value in fields.items():
                if name in self._fields and _is_copied(value, problem):
                    yield (function or as_json(others), name), value


def _objects(problem: Problem) -> list[tuple[str, Json]]:
    """Each call's name and arguments, or else the answer's own fields."""
    if (fields := as_object(problem.answer)) is not None:
        return [("", fields)]
    return [(call["name"], call["arguments"]) for call in as_calls(problem.answer)]


def _is_copied(value: object, problem: Problem) -> bool:
    """Whether it is words of the input. A number may have been worked out, so it never counts."""
    if not isinstance(value, str) or not re.search(r"[^\W\d]{2}", value) or '"' in value:
        return False
    return _is_mentioned(value, problem)


def _is_mentioned(value: str, problem: Problem) -> bool:
    return bool(_mentions([value]).search(_text(problem)))


def _text(problem: Problem) -> str:
    chat = problem.conversation
    return "\n".join(message["content"] for message in chat.messages) if chat else problem.prompt


def _mentions(values: Sequence[str]) -> re.Pattern[str]:
    return re.compile(rf"(?<!\w)(?:{'|'.join(map(re.escape, values))})(?!\w)", re.IGNORECASE)


def _swapped(problem: Problem, swaps: dict[str, str]) -> Problem:
    pattern, by_case = _mentions(list(swaps)), {old.lower(): new for old, new in swaps.items()}

    def in_text(text: str) -> str:
        # A mention in lower case stays so, which shows how to restore the capitals.
        return pattern.sub(
            lambda m: swaps.get(m[0]) or by_case.get(m[0].lower(), m[0]).lower(), text
        )

    def in_fields(fields: Json) -> Json:
        return {k: swaps.get(v, v) if isinstance(v, str) else v for k, v in fields.items()}

    def in_call(call: Json) -> Json:
        return call | {"arguments": in_fields(call["arguments"])}

    def in_message(message: Json) -> Json:
        calls = [c | {"function": in_call(c["function"])} for c in message.get("tool_calls", ())]
        return message | {"content": in_text(message["content"]), "tool_calls": calls}

    if (fields := as_object(problem.answer)) is not None:
        answer = as_json(in_fields(fields))
    else:
        remark = in_text(problem.answer.partition(CALL_START)[0])
        answer = remark + "\n".join(call_text(in_call(call)) for call in as_calls(problem.answer))
    chat = problem.conversation
    chat = chat and chat.model_copy(update={"messages": list(map(in_message, chat.messages))})
    changed = {"prompt": in_text(problem.prompt), "answer": answer, "conversation": chat}
    return problem.model_copy(update=changed)
