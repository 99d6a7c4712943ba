"""Rows with no answers. The user's reward function, or a judge, scores a whole batch of replies."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence

from nestrl.store.user_module import find_function
from nestrl.tasks.family import Ended, Preamble
from nestrl.tasks.rows import RowsFamily
from nestrl.tasks.user import relay
from nestrl.types.errors import Fault
from nestrl.types.records import Environment, Json, Problem, RolloutId, ToolCall, Transcript

JUDGE = "judge"
"""The name of the scorer, and of the folder of its grades."""
_RUBRIC = '''def reward(problem, rollout):
    """What to add to the user's own reward, which is given outside the sandbox."""
    return 0.0
'''


class RewardedRows(RowsFamily):
    has_answers = False

    def score_all(self, ended: Ended) -> list[float]:
        """The eval's scores. A judge grades each reply alone."""
        scores = self.rewards(ended)
        if None in scores:
            raise Fault("the judge gave no grade for a reply; try again, or use another --judge")
        return [score or 0.0 for score in scores]

    def score(self, problem: Problem, transcript: Transcript) -> float:
        return self.score_all([(problem, transcript)])[0]

    def rewards(self, ended: Ended) -> Sequence[float | None]:
        return self._judged(ended) if self.rows.scorer == JUDGE else self._by_rubric(ended)

    def training_environment(self, workspace: Environment) -> Environment:
        return _WithRewards(workspace, self)

    def preamble(self, by_line: bool) -> Preamble:
        return (("system", ""),)

    def files(self) -> dict[str, str]:
        return super().files() | {"rubric.py": _RUBRIC}

    def guide(self, level: int) -> str:
        return (
            "The student replies to a prompt in plain text. The user's own reward scores it, and "
            "`rubric.py` adds to that in training. A problem's `answer` holds its row's columns."
        )

    def _by_rubric(self, ended: Ended) -> list[float]:
        """Call the function as TRL does: with texts, or with lists of messages for chats."""
        prompts = [p.conversation.messages if p.conversation else p.prompt for p, _ in ended]
        completions = [
            [{"role": "assistant", "content": t.answer or ""}] if p.conversation else t.answer or ""
            for p, t in ended
        ]
        rows = [json.loads(problem.answer) for problem, _ in ended]
        columns = {name: [row.get(name) for row in rows] for row in rows for name in row}
        name = find_function("--rubric", self.rows.scorer).name
        given = columns | {"prompts": prompts, "completions": completions}
        return list(self.scorer_process.ask("rewards", name, given))

    def _judged(self, ended: Ended) -> list[float | None]:
        groups: dict[int, list[int]] = defaultdict(list)
        for at, (problem, _) in enumerate(ended):
            groups[id(problem)].append(at)
        questions = [_question([ended[at] for at in group]) for group in groups.values()]
        grades: dict[int, float] = {}
        answers = relay.ask(self.rows.folder / JUDGE, questions)
        for group, answer in zip(groups.values(), answers, strict=True):
            grades.update(zip(group, answer or (), strict=False))
        return [grades.get(at) for at in range(len(ended))]


def _question(group: Ended) -> Json:
    problem, _ = group[0]
    chat = problem.conversation
    messages = chat.messages if chat else [{"role": "user", "content": problem.prompt}]
    return {"messages": messages, "replies": [transcript.answer or "" for _, transcript in group]}


class _WithRewards:
    """A workspace's environment, to whose rewards the family's own are added."""

    def __init__(self, workspace: Environment, family: RewardedRows) -> None:
        self._workspace = workspace
        self._family = family
        self._open: dict[RolloutId, Problem] = {}

    def open(self, problems: Sequence[Problem]) -> list[RolloutId]:
        ids = self._workspace.open(problems)
        self._open.update(zip(ids, problems, strict=True))
        return ids

    def call(self, calls: Sequence[tuple[RolloutId, ToolCall]]) -> list[str]:
        return self._workspace.call(calls)

    def score(self, done: Mapping[RolloutId, Transcript]) -> list[float | None]:
        own = self._family.rewards([(self._open.pop(id_), done[id_]) for id_ in done])
        pairs = zip(own, self._workspace.score(done), strict=True)
        return [None if a is None or b is None else a + b for a, b in pairs]
