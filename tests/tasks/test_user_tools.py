"""A user's tools and scorer, which run in a process of their own."""

from contextlib import closing
from pathlib import Path

import pytest

import nestrl
from nestrl.sandbox.workspace import SandboxedWorkspace
from nestrl.tasks.families import rows_family
from nestrl.tasks.user.process import UserProcess
from nestrl.types.errors import JobError
from nestrl.types.settings import SandboxSettings
from nestrl.types.task import CallLimits, Rows
from own_tools import PLANS, crm_server, open_tools

pytestmark = pytest.mark.slow


@pytest.fixture
def crm():
    with crm_server() as server:
        yield server


def test_an_outage_is_a_fault_and_a_bad_argument_is_a_result(crm):
    with open_tools() as tools:
        assert [tools.call("plan", ["A100"]) for _ in range(2)] == [PLANS["A100"]] * 2
        assert crm.asked == ["A100"]
        assert tools.call("plan", ["A999"]) == "error: HTTP 404"
        assert tools.call("plan", ["A-odd"]) == "error: HTTP 500"
        crm.status = 503
        with pytest.raises(nestrl.Fault, match=r"tools\.py:\d+: HTTP 503"):
            tools.call("plan", ["A101"])
        crm.status = None
        assert tools.call("plan", ["A101"]) == PLANS["A101"]


def test_schemas_conversion_and_limits():
    source = '''
import os, time
from os.path import join
from typing import Literal

async def scale(n: int, unit: Literal["m", "km"], *, by: list[float], digits: int = 1):
    """Scale a length.

    Args:
        n: The length.
    """
    return {"value": n * sum(by), "unit": unit}

def wait(): time.sleep(60)
def long(): return "x" * 99
def unset(): return os.environ["NO_SUCH_TOKEN"]
def _private(): pass
'''
    with open_tools(source, result_characters=50) as tools:
        scale, *others = tools.describe()
        assert [tool.name for tool in others] == ["wait", "long", "unset"]
        assert (scale.signature, scale.description) == ("scale(n, unit, by)", "Scale a length.")
        assert scale.properties["n"] == {"type": "integer", "description": "The length."}
        assert tools.call("scale", ["3", "km", "[1, 0.5]"]) == '{"value":4.5,"unit":"km"}'
        assert tools.call("scale", ["three", "km", "[]"]).startswith("error: Input should be")
        assert tools.call("long", []) == "x" * 50
        with pytest.raises(nestrl.Fault, match="NO_SUCH_TOKEN"):
            tools.call("unset", [])
    with (
        open_tools(seconds=0.1) as tools,
        pytest.raises(nestrl.Fault, match=r"no answer in 0\.1 s"),
    ):
        tools.call("wait", [])
    with (
        open_tools("x = 1\ndef (") as tools,
        pytest.raises(nestrl.UserError, match=r"py:2: Syntax"),
    ):
        tools.describe()


def test_workspace_code_can_call_the_tools_but_not_read_them_or_catch_an_outage(crm, tmp_path):
    with open_tools() as tools:
        named = {"tools_file": tmp_path / "tools.py", "tools": tools.describe()}
    columns = {"inputs": ("text",), "label": "label", "max_characters": 99, "scorer": "exact"}
    rows = Rows(folder=tmp_path, calls=CallLimits(max_calls=2), **columns, **named)

    def prompt(expression):
        data = (
            "import user\ndef problems(rng):\n"
            f"    try: text = str({expression})\n"
            "    except BaseException as error: text = type(error).__name__\n"
            "    return [{'prompt': text, 'answer': 'a'}]"
        )
        files = {"data.py": data, "tools.py": "", "rubric.py": "def reward(p, r): return 0"}
        with SandboxedWorkspace(files, SandboxSettings(), user=family.for_workspace()) as workspace:
            return workspace.problems()[0].prompt

    with closing(rows_family(rows)) as family:
        assert prompt("user.call('plan', 'A100')") == PLANS["A100"]
        assert prompt("user.call('build_opener')").startswith("error: no such tool")
        assert prompt(f"open({str(rows.tools_file)!r}).read()") == "PermissionError"
        with pytest.raises(JobError, match="over 2 different calls"):
            prompt("[user.call('plan', f'A11{n}') for n in range(5)]")
        crm.status = 401
        with pytest.raises(nestrl.Fault, match="HTTP 401"):
            prompt("user.call('plan', 'A120')")


def test_annotations_for_type_checkers_and_results_that_json_lacks():
    source = """
from __future__ import annotations
import array, sqlite3
from typing import TYPE_CHECKING
if TYPE_CHECKING:
    from elsewhere import Row

class Account:
    def __init__(self): self.plan, self._client = "gold", object()

def row(n: int, like: Row | None = None) -> Row:
    db = sqlite3.connect(":memory:")
    db.row_factory = sqlite3.Row
    return db.execute("select ? + 1 as seats", [n]).fetchone()
def account(): return [Account(), array.array("i", [1, 2])]
"""
    with open_tools(source) as tools:
        assert [tool.signature for tool in tools.describe()] == ["row(n)", "account()"]
        assert tools.call("row", ["2"]) == '{"seats":3}'
        assert tools.call("account", []) == '[{"plan":"gold"},[1,2]]'


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("class Db: pass\ndef query(db: Db): pass", "query: .* type of db; .* _query"),
        ("\n\nimport sibling", r"^sibling\.py:1: SyntaxError"),
    ],
)
def test_a_broken_tools_file_is_refused_with_the_place(source, message):
    Path("sibling.py").write_text("def (")
    with open_tools(source) as tools, pytest.raises(nestrl.UserError, match=message):
        tools.describe()


def test_a_scorer_gets_the_prompt_only_if_it_asks():
    Path("judge.py").write_text("""
def near(answer, expected, within=0.5, **more): return abs(len(answer) - len(expected)) < within
def quoted(answer, expected, question): return answer in question
def named(answer, expected, *, prompt=""): return answer in prompt
""")
    with closing(UserProcess(Path("judge.py").resolve(), 20)) as judge:
        for function in ("near", "quoted", "named"):
            assert judge.ask("score", function, "ab", "cd", "say ab") == 1
