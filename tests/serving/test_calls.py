"""A student that calls functions: tuned, served, and run by llama.cpp from its GGUF file."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM

import nestrl
from call_logs import TOOLS, chat, said, save_student, write_lines
from nestrl.console.text import describe_tune
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.serving import llama_cpp
from nestrl.serving.gguf_file import write_gguf
from nestrl.tasks.families import rows_family
from nestrl.tasks.scorers import as_calls
from nestrl.types.task import Replies, Rows
from served_students import served
from tuned_students import scored
from tutorials import run

SEALED = [chat(number) for number in range(1000, 1021)]
needs_llama_cpp = pytest.mark.skipif(not llama_cpp.is_installed(), reason="no llama-server on PATH")


@pytest.fixture(scope="module")
def caller(tmp_path_factory, served_home, quick):
    folder = tmp_path_factory.mktemp("calls")
    return nestrl.tune(
        write_lines(folder / "logs.jsonl", map(chat, range(280))),
        test=write_lines(folder / "test.jsonl", SEALED),
        student=save_student(folder / "student"),
        settings=nestrl.load_settings(quick, {"tune.answers.lr": 6e-3}),
        home=served_home,
    )


def calls_of(message):
    made = message.tool_calls or ()
    return [{"name": c.function.name, "arguments": json.loads(c.function.arguments)} for c in made]


def test_calls_are_learnt(caller):
    assert (caller.scorer, caller.outcome) == ("calls", "trained")
    assert caller.post >= caller.whole > 0.85 > 0.5 > caller.pre
    assert {one.name for one in caller.errors_by_function} == {"weather", "lights", "(no call)"}
    assert "weather.days" in {one.name for one in caller.errors_by_argument}
    assert "rows wholly right" in describe_tune(caller)


def test_the_openai_client_gets_each_call_that_was_scored(caller):
    def ask(log):
        asked = {"model": "any", "messages": log["messages"][:-1], "tools": log["tools"]}
        whole = client.chat.completions.create(**asked).choices[0]
        with client.chat.completions.stream(**asked) as stream:
            streamed = stream.get_final_completion().choices[0]
        assert calls_of(streamed.message) == calls_of(whole.message)
        assert streamed.finish_reason == whole.finish_reason
        return whole

    with served(caller.run_dir) as client, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(ask, SEALED))
    for reply, row in zip(replies, scored(caller), strict=True):
        assert calls_of(reply.message) == (wanted := as_calls(row["answer"]))
        assert (reply.message.content, reply.finish_reason) == (
            (None, "tool_calls") if wanted else (row["answer"], "stop")
        )


def test_tool_choice_and_response_format_are_kept(caller):
    def ask(text, **more):
        reply = client.chat.completions.create(model="any", messages=[said("user", text)], **more)
        return reply.choices[0].message

    def form(**properties):
        schema = {
            "properties": properties,
            "required": [*properties],
            "additionalProperties": False,
        }
        return {
            "type": "json_schema",
            "json_schema": {"name": "a", "schema": schema | {"type": "object"}},
        }

    both, named = (
        "so ok hi both lights on in Rome",
        {"type": "function", "function": {"name": "lights"}},
    )
    with served(caller.run_dir) as client:
        assert len(ask(both, tools=TOOLS).tool_calls) == 2
        assert len(ask(both, tools=TOOLS, parallel_tool_calls=False).tool_calls) == 1
        assert ask(both, tools=TOOLS, tool_choice="none").tool_calls is None
        assert (
            calls_of(ask("hi so ok thanks", tools=TOOLS, tool_choice=named))[0]["name"] == "lights"
        )
        shaped = ask("thanks", response_format=form(mood={"enum": ["good", "bad"]}))
        assert json.loads(shaped.content) in ({"mood": "good"}, {"mood": "bad"})
        with pytest.raises(openai.BadRequestError, match="schema cannot be enforced"):
            ask("thanks", response_format=form(mood={"type": "feeling"}))
        with pytest.raises(openai.BadRequestError, match="tool_choice"):
            ask("thanks", tools=TOOLS[:1], tool_choice=named)


def test_predict_reads_a_file_of_chats_whole(caller):
    run(["nestrl", "predict", str(caller.run_dir), str(write_lines("new.jsonl", SEALED))])
    made = map(json.loads, Path("new.predictions.jsonl").read_text().splitlines())
    assert [row["prediction"] for row in made] == [row["answer"] for row in scored(caller)]
    (one,) = nestrl.predict(caller.run_dir, "hi so ok lights off")
    assert one.calls == ({"name": "lights", "args": {"on": False}},)


@needs_llama_cpp
def test_a_stock_llama_server_gives_the_scored_calls(caller):
    made = nestrl.export(caller.run_dir, gguf=True, home=caller.run_dir.parent)
    assert made.llama_cpp_same_answers == made.same_answers == len(SEALED)
    assert "FROM ./model.gguf" in (made.out / "Modelfile").read_text()
    assert "llama.cpp gave the same answer on 21 of 21" in (made.out / "README.md").read_text()
    # The rows as they were logged, with their arguments in another order than the schema's.
    with llama_cpp.llama_server(made.out / "model.gguf") as client:
        for log, row in zip(SEALED, scored(caller), strict=True):
            asked = log | {"messages": log["messages"][:-1], "parallel_tool_calls": True}
            (choice,) = client.post("/v1/chat/completions", json=asked).json()["choices"]
            message = openai.types.chat.ChatCompletionMessage(**choice["message"])
            assert calls_of(message) == as_calls(row["answer"])


@needs_llama_cpp
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama3", "qwen2", "qwen3"])
def test_llama_cpp_computes_what_transformers_does(kind, tmp_path):
    student, text = save_student(tmp_path / "student", kind), "weather in Zürich, for 12 days " * 4
    columns = {"inputs": ("text",), "label": "a", "max_characters": 99, "scorer": "exact"}
    form = PromptFormat.of(
        rows_family(Rows(folder=Path(), **columns, replies=Replies())), 1, student
    )
    write_gguf(network := AutoModelForCausalLM.from_pretrained(student), form, tmp_path)
    tokens = list(form.tokenizer.text(text))
    with llama_cpp.llama_server(tmp_path / "model.gguf") as client:
        assert client.post("/tokenize", json={"content": text}).json()["tokens"] == tokens
        # The bias draws a whole character, without which no probabilities are reported.
        asked = {"prompt": tokens, "n_predict": 1, "n_probs": 20, "logit_bias": [[tokens[0], 99]]}
        reply = client.post("/completion", json=asked)
    (first,) = reply.json()["completion_probabilities"]
    theirs = {one["id"]: one["logprob"] for one in first["top_logprobs"]}
    ours = network(torch.tensor([tokens])).logits[0, -1].log_softmax(0)
    assert list(theirs.values()) == pytest.approx(ours[list(theirs)].tolist(), abs=0.03)


def test_gguf_is_refused_where_llama_cpp_could_not_run_the_student(labelled, with_tools):
    for tuned, message in (with_tools, "a tune with --tools"), (labelled, "not a byte-level BPE"):
        with pytest.raises(nestrl.UserError, match=message):
            nestrl.export(tuned.run_dir, gguf=True, home=tuned.run_dir.parent)
    assert not Path("exports").exists()
