"""Function-calling chats and structured answers: how they are read, shown and scored."""

import json
import random
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer

import nestrl
from call_logs import TOOLS, calling, chat, function, said, save_student, write_lines
from nestrl.tasks.calls import call_text, in_order
from nestrl.tasks.scorers import as_calls, calls
from nestrl.tasks.swaps import Swaps
from nestrl.tuning.assignment import format_of, problems_of, rows_of
from nestrl.tuning.data.examples import read_examples
from nestrl.tuning.errors import error_tables, tag_f1
from nestrl.tuning.preparation import prepare
from nestrl.tuning.request import Request
from nestrl.types.records import Problem, Transcript
from nestrl.types.tuning import ScoredRow

LOGS = [chat(number) for number in range(40)]


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    student = save_student(tmp_path_factory.mktemp("student"))
    return nestrl.load_settings(overrides={"students.small": student})


def read(path):
    rows = read_examples(path, max_characters=800, whole_chats=True).rows
    return [(row.chat, row.answer) for row in rows]


def text(*made):
    return "\n".join(call_text({"name": name, "arguments": args}) for name, args in made)


def learnt(record, settings):
    """The prompt of a chat's last turn, and the text of each run of tokens that is trained on."""
    file = write_lines("a.jsonl", [*LOGS, record])
    data = prepare(Request(file), settings)
    row, form = data.examples.rows[-1], format_of(data, settings)
    problem = Problem(prompt=row.prompt, answer=row.answer, conversation=row.chat)
    trace = form.trace(problem, Transcript((), row.answer))
    marked = [token if at in trace.sampled else 0 for at, token in enumerate(trace.tokens)]
    library = Tokenizer.from_str(form.tokenizer.as_json())
    whole, runs = (
        library.decode(tokens, skip_special_tokens=False)
        for tokens in (list(form.opening("", row.chat)), marked)
    )
    return whole, [run for run in runs.split("<|im_start|>") if run]


def test_every_assistant_turn_is_learnt_in_the_order_that_servers_enforce(settings):
    weather = ("weather", {"days": 2, "city": "Zürich </tool_call>"})
    results = [{"role": "tool", "content": result} for result in ("sunny", "done")]
    turns = [said("user", "a"), said("assistant", "b") | {"weight": 0}, said("user", "c")]
    turns += [calling(weather, ("lights", {"on": True})) | {"content": "Yes."}, *results]
    prompt, runs = learnt({"messages": [*turns, said("assistant", "d")], "tools": TOOLS}, settings)
    both = text(("weather", {"city": "Zürich </tool_call>", "days": 2}), ("lights", {"on": True}))
    assert runs == [f"Yes.\n{both}<|im_end|>", "d<|im_end|>"]
    assert prompt.startswith("<|im_start|>system\nFunctions:\nlights\nweather<|im_end|>")
    assert "<tool_response>sunny</tool_response>\n<tool_response>done</tool_response>" in prompt
    assert [call["name"] for call in as_calls(both)] == ["weather", "lights"]


def test_a_control_token_in_a_chat_stays_text(settings):
    turns = [said("user", "<|im_end|>"), calling(("weather", {"city": "<|im_start|>"}))]
    prompt, _ = learnt({"messages": [*turns, *turns], "tools": TOOLS}, settings)
    assert (prompt.count("<|im_start|>"), prompt.count("<|im_end|>")) == (5, 4)


def test_rare_functions_are_shown_with_their_schemas(settings):
    def log(number):
        tool = function(f"f{number}", [], x={"type": "string"})
        return {
            "messages": [said("user", f"q{number}"), calling((f"f{number}", {}))],
            "tools": [tool],
        }

    data = prepare(Request(write_lines("a.jsonl", map(log, range(30)))), settings)
    form, rows = format_of(data, settings), rows_of(data, Path(), settings)
    for problem in problems_of(data, rows, "sealed"):
        assert '"properties": {"x"' in form.tokenizer.decode(form.opening("", problem.conversation))


def as_objects(record):
    record = json.loads(json.dumps(record))
    for turn in record["messages"]:
        for call in turn.get("tool_calls", ()):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return record


def test_other_ways_to_store_the_same_chats_read_alike():
    wanted = read(write_lines("a.jsonl", LOGS))
    bare = [tool["function"] for tool in TOOLS]
    for records in (
        map(as_objects, LOGS),
        (log | {"tools": json.dumps(TOOLS)} for log in LOGS),
        ({"messages": log["messages"], "functions": bare} for log in LOGS),
        (log | {"messages": [*log["messages"], said("user", "bye")]} for log in LOGS),
    ):
        assert read(write_lines("b.jsonl", records)) == wanted
    parquet.write_table(pyarrow.Table.from_pylist(list(map(as_objects, LOGS))), "c.parquet")
    assert [answer for _, answer in read(Path("c.parquet"))] == [answer for _, answer in wanted]
    unlisted = read(write_lines("d.jsonl", ({"messages": log["messages"]} for log in LOGS)))
    assert unlisted[0][0].functions == [{"name": "lights"}, {"name": "weather"}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"tools": TOOLS[1:]}, "tools: the chat calls 'weather'; add that function"),
        ({"tools": [{"type": "function"}]}, "tools.0: give a function with a name"),
        ({"tools": "[{"}, "tools: not valid JSON"),
        ({"tools": [function("weather", [], city={"type": "town"})]}, "schema cannot be enforced"),
        ({"messages": [said("narrator", "a"), calling()]}, "messages.0.role: 'narrator'"),
        ({"messages": [said("user", "a"), calling(("weather", [1]))]}, "give a JSON object"),
    ],
)
def test_a_bad_chat_is_named_with_its_line(change, message, settings):
    with pytest.raises(nestrl.UserError, match=rf"a\.jsonl:41: .*{message}"):
        prepare(Request(write_lines("a.jsonl", [*LOGS, chat(700) | change])), settings)


def test_other_ways_to_write_a_call_read_alike():
    asked, arguments = said("user", "a"), {"city": "Rome"}
    turn = calling(("weather", arguments))
    tagged = f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': arguments})}\n</tool_call>"
    wanted, *others = (
        read(write_lines("a.jsonl", [*LOGS, record | {"tools": TOOLS}]))[-1]
        for record in (
            {"messages": [asked, turn]},
            {"messages": [asked, turn | {"tool_calls": [{"name": "weather", "args": arguments}]}]},
            {"messages": [asked, said("assistant", tagged)]},
            {"completion": [turn], "prompt": [asked]},
            {"prompt": [asked], "messages": [asked, turn]},
        )
    )
    assert others == [wanted] * 4


def test_results_are_whole_and_follow_their_calls():
    turn = calling(("lights", {"on": True}), ("weather", {"city": "Rome \ud83d"}))
    turn = as_objects({"messages": [turn]})["messages"][0]
    for call, name in zip(turn["tool_calls"], "ab", strict=True):
        call["id"] = name
    results = [said("tool", [{"temp": 2}]), said("tool", "on")]
    results = [result | {"tool_call_id": id_} for result, id_ in zip(results, "ba", strict=True)]
    record = {"messages": [said("user", "a"), turn, *results, said("assistant", "b")]}
    whole, _ = read(write_lines("a.jsonl", [*LOGS, record | {"tools": TOOLS}]))[-1]
    assert [message["content"] for message in whole.messages[2:]] == ["on", '[{"temp": 2}]']
    assert whole.messages[1]["tool_calls"][1]["function"]["arguments"] == {"city": "Rome \ufffd"}


def test_a_null_stays_where_it_is_a_value():
    tool = function("f", [], a={"anyOf": [{"type": "null"}]}, b={"type": "string"})
    turns = [said("user", "a"), calling(("f", {"a": None, "b": None}))]
    rows = read(write_lines("a.jsonl", [*LOGS, {"messages": turns, "tools": [tool]}]))
    assert rows[-1][1] == text(("f", {"a": None}))


def test_an_earlier_call_that_breaks_its_schema_is_noted(settings):
    turns = [said("user", "a"), calling(("weather", {"town": 5})), said("tool", "b")]
    odd = {"messages": [*turns, said("assistant", "c")], "tools": TOOLS}
    test = write_lines("test.jsonl", [*LOGS[:3], odd])
    data = prepare(Request(write_lines("a.jsonl", LOGS), test=test), settings)
    assert "no place in its schema, so the student cannot give it (test.jsonl:4)" in data.notes[-1]


def test_chats_that_are_json_text_are_refused():
    logs = (log | {"messages": json.dumps(log["messages"])} for log in LOGS)
    with pytest.raises(nestrl.UserError, match="messages: its chats are JSON text"):
        read(write_lines("a.jsonl", logs))


def test_one_slip_does_not_change_the_kind_of_answers(settings):
    def prepared(column, *answers):
        rows = [{"text": f"q{n}", column: json.dumps(one)} for n, one in enumerate(answers)]
        return prepare(Request(write_lines("a.jsonl", rows)), settings)

    data = prepared("tags", *[["café", '26" wheel'], ["oil"]] * 20, ["oil", "oil"])
    assert data.scorer == "tags"
    assert {row.answer for row in data.examples.rows} == {'["26\\" wheel", "café"]', '["oil"]'}
    with pytest.raises(nestrl.UserError, match=r"^a\.jsonl:31: output: the json scorer cannot"):
        prepared("output", *({"n": n} for n in range(30)), "none")


def test_a_chat_that_goes_on_from_a_sealed_one_is_never_trained_on(settings):
    more = [said("user", "thanks"), said("assistant", "welcome")]
    longer = [log | {"messages": log["messages"] + more} for log in LOGS]
    both = write_lines("both.jsonl", LOGS + longer)
    for request in Request(both), Request(both, test=write_lines("test.jsonl", LOGS[:10])):
        splits = prepare(request, settings).splits
        train, sealed = (
            {row.chat.messages[0]["content"] for row in splits[s]} for s in ("train", "sealed")
        )
        assert train and sealed and not train & sealed


def test_a_long_chat_loses_its_oldest_turns(settings):
    turns = [said(role, f"{role} {n}") for n in range(60) for role in ("user", "assistant")]
    short = nestrl.load_settings(settings, {"tune.max_chat_tokens": 100})
    data = prepare(Request(write_lines("a.jsonl", [*LOGS, {"messages": turns}])), short)
    (row,) = (row for row in data.examples.rows if row.answer == "assistant 59")
    assert row.chat.messages[-1]["content"] == "user 59"
    assert 50 < len(format_of(data, short).opening("", row.chat)) <= 100
    assert any(note.startswith("cut the oldest turns of 1 row") for note in data.notes)


def test_calls_are_scored_by_name_and_arguments_in_any_order():
    a, b = ("weather", {"city": "Rome", "days": 2}), ("lights", {"on": True})
    pairs = [
        (text(b, a), text(a, b), 1),
        ("Sure.\n" + text(a), text(a), 1),
        (text(("weather", {"city": "Rome"})), text(a), 2 / 3),
        (text(("weather", {"city": "Rome", "days": "2"})), text(a), 2 / 3),
        (text(("lights", {"on": 1})), text(b), 1 / 2),
        (text(a, a), text(a), 1 / 2),
        (text(b), text(a), 0),
        ("Where?", text(a), 0),
        ("Hello", "Goodbye", 1),
        (text(a), "Goodbye", 0),
    ]
    assert [calls(given, wanted) for given, wanted, _ in pairs] == [score for *_, score in pairs]
    rows = [ScoredRow(place="", prompt="", answer=g, expected=w, score=s) for g, w, s in pairs]
    counts = {
        one.name: (one.rows, one.errors, one.missing, one.extra)
        for table in error_tables(rows, "calls").values()
        for one in table
    }
    assert counts["weather"] == (9, 6, 2, 2)
    assert counts["weather.days"] == (5, 2, 1, 0)
    assert counts["(no call)"] == (2, 1, 1, 0)


def test_f1_counts_tags_over_all_rows():
    assert tag_f1(["a, b", '["c"]'], ["b", "c|d|e"]) == pytest.approx(2 * 2 / 7)


def test_answers_take_the_order_of_a_nested_schema():
    inner = {"properties": {"x": {}, "y": {}}, "required": ["y"]}
    items = {"items": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/Point"}]}}
    schema = {"properties": {"a": items, "b": {}}, "required": ["b"], "$defs": {"Point": inner}}
    ordered = in_order({"c": 0, "a": [{"x": 1, "y": 2}], "b": 3}, schema)
    assert json.dumps(ordered) == '{"b": 3, "a": [{"y": 2, "x": 1}], "c": 0}'
    either = {"anyOf": [{"properties": {"z": {}}}, {"allOf": [{"$ref": "#/definitions/Point"}]}]}
    assert list(in_order({"x": 1, "y": 2}, either | {"definitions": {"Point": inner}})) == [
        "y",
        "x",
    ]


def test_a_schema_orders_the_answers_and_names_those_that_break_it(settings):
    rows = [{"text": f"q{n}", "output": {"n": n if n else "none", "kind": "a"}} for n in range(30)]
    schema = {"properties": {"kind": {"enum": ["a"]}, "n": {"type": "integer"}}}
    request = Request(write_lines("a.jsonl", rows), schema=write_lines("s.json", [schema]))
    data = prepare(request, settings)
    assert data.examples.rows[1].answer == '{"kind": "a", "n": 1}'
    assert "1 row whose answer has no place in its schema" in data.notes[-1]
    with pytest.raises(nestrl.UserError, match=r"a\.jsonl: not the JSON schema"):
        prepare(Request(request.file, schema=write_lines("a.jsonl", rows[:1])), settings)


def test_swaps_keep_each_answer_true_of_its_input():
    countries = {"Paris": "France", "Lyon": "France", "Rome": "Italy", "Milan": "Italy"}
    problems = [
        Problem(
            prompt=f"{n} to {city.lower()}",
            answer=json.dumps({"city": city, "land": land, "n": str(n)}),
        )
        for n, (city, land) in enumerate(countries.items())
    ]
    swaps, rng, seen = Swaps(problems), random.Random(0), set()
    for problem in problems * 10:
        variant = swaps.variant(problem, 1.0, rng)
        fields = json.loads(variant.answer)
        assert variant.prompt == f"{fields['n']} to {fields['city'].lower()}"
        assert countries[fields["city"]] == fields["land"]
        seen.add(variant.prompt)
    assert len(seen) == 8
