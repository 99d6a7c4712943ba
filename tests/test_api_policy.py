import asyncio
import json
import logging
import time
import traceback
from dataclasses import replace
from email.utils import formatdate
from pathlib import Path

import pytest

from chat_server import ChatServer, Reply, error_reply, text_reply, tool_reply
from nestrl.agent.policies import api
from nestrl.agent.policies.api_replies import read_reply
from nestrl.store.files import read_lines
from nestrl.store.ledger import Ledger
from nestrl.types.errors import EpisodeOverBudget, Fault, UserError
from nestrl.types.records import Message, ToolSpec, Usage
from nestrl.types.settings import ApiSettings

KEY = "sk-test-0123456789abcdef"
TOOLS = [ToolSpec("read_file", "Read a file.", ("path",))]
COSTS = Path("costs.jsonl")


def answer_all(turn):
    results = [Message("tool", call.error or "ok", call.id) for call in turn.calls]
    return results or [Message("user", "Use a tool.")]


def talk(url, turns=1, *, answer=answer_all, run_budget=None, **settings):
    async def converse():
        endpoint = api.Endpoint("a/model", url, ApiSettings(backoff_seconds=0, **settings))
        policy = endpoint.policy(TOOLS, Ledger(COSTS, "run", run_budget).meter("one", 1.0))
        try:
            said = [await policy.act([Message("system", "Be good."), Message("user", "Go.")])]
            while len(said) < turns:
                said.append(await policy.act(answer(said[-1])))
            return said
        finally:
            await endpoint.close()

    return asyncio.run(converse())


def costs():
    return [line["usd"] for line in read_lines(COSTS)]


def test_tools_results_and_reasoning_are_sent_back():
    details = [{"type": "reasoning.encrypted", "data": "é==", "index": 0, "id": None}]
    first = tool_reply(("read_file", {"path": "a"}), cost=0.01, reasoning_details=details)
    with ChatServer([first, text_reply("done")]) as server:
        one, two = talk(server.url, 2)
    (call,) = one.calls
    assert (call.name, call.args, one.usage) == ("read_file", {"path": "a"}, Usage(100, 20, 0.01))
    assert (two.text, two.calls) == ("done", ())
    request = server.requests[1]
    assert (request["tools"], request["max_tokens"]) == ([TOOLS[0].schema()], 16_000)
    assert request["messages"][2]["reasoning_details"] == details
    assert request["messages"][3] == {"role": "tool", "tool_call_id": call.id, "content": "ok"}
    assert costs() == [0.01, 0.0]


@pytest.mark.parametrize(
    ("sent", "args"),
    [
        (json.dumps(json.dumps({"path": "a"})), {"path": "a"}),
        ("", {}),
        ('{"path": "a\nb"}', {"path": "a\nb"}),
        ('{"path": "\\ud800"}', {"path": "?"}),
        ({"path": 3, "deep": {"a": True}, "gone": None}, {"path": "3", "deep": '{"a": true}'}),
        ('{"path": "a', None),
        ("[1]", None),
        pytest.param("[" * 100_000, None, id="deep"),
    ],
)
def test_odd_arguments_are_decoded_or_refused_and_the_episode_goes_on(sent, args):
    with ChatServer([tool_reply(("read_file", sent)), text_reply("done")]) as server:
        (call,) = talk(server.url, 2)[0].calls
    assert call.args == (args or {})
    assert (call.error is not None) == (args is None)


def test_bad_ids_bad_names_and_skipped_calls_leave_a_valid_history():
    calls = [{"id": "a", "function": {"name": "read file!"}}, {"id": "a"}, None]

    def answer_one(turn):
        return [Message("user", "Hurry."), Message("tool", "ok", turn.calls[1].id)]

    with ChatServer([text_reply(None, tool_calls=calls), text_reply("done")]) as server:
        turn, _ = talk(server.url, 2, answer=answer_one)
    assert len({call.id for call in turn.calls}) == 3
    assert turn.calls[0].name == "read file!"


@pytest.mark.parametrize(
    ("cost", "upstream", "flag", "usd"),
    [
        (0.005, 0.1, {"is_byok": True}, 0.105),
        (0.005, 0.1, {}, 0.105),
        (0.1, 0.1, {"is_byok": False}, 0.1),
        (0.1, 0.1, {}, 0.1),
        (0.1, None, {}, 0.1),
    ],
)
def test_upstream_cost_is_added_only_for_the_users_own_provider_key(cost, upstream, flag, usd):
    usage = {"cost_details": {"upstream_inference_cost": upstream}, **flag}
    body = json.dumps(text_reply("hi", cost=cost, usage=usage).body)
    assert read_reply(200, {}, body, ApiSettings()).usage.usd == pytest.approx(usd)


@pytest.mark.parametrize("cost", [None, -1, float("nan")])
def test_an_unknown_price_is_null_and_is_told_once(cost, caplog):
    with ChatServer([text_reply("hi", cost=cost)] * 2) as server:
        assert talk(server.url, 2)[0].usage.usd is None
    assert costs() == [None, None]
    assert caplog.text.count("episode budget is off") == 1


def test_a_run_budget_needs_prices():
    with ChatServer([text_reply("hi", cost=None)] * 2) as server:
        with pytest.raises(UserError, match="usd_per_million_prompt"):
            talk(server.url, run_budget=5)
        with pytest.raises(UserError, match="give both"):
            talk(server.url, usd_per_million_prompt=1)
        talk(server.url, run_budget=5, usd_per_million_prompt=1, usd_per_million_completion=10)
    assert costs() == [None, pytest.approx(0.0003)]


def test_transient_failures_are_retried_and_billed_tries_are_metered():
    broken = text_reply("partial", finish_reason="error")
    script = [
        error_reply(503),
        error_reply(429, inside_200=True),
        Reply({**broken.body, "usage": None}),
        Reply("<html>gateway</html>"),
        text_reply("partial", finish_reason="error", cost=0.125),
        text_reply("", cost=0.25),
        text_reply("whole", cost=0.5),
    ]
    with ChatServer(script) as server:
        (turn,) = talk(server.url, retries=6)
    assert (turn.text, turn.usage.usd) == ("whole", 0.875)
    assert costs() == [0.125, 0.25, 0.5]
    assert all(request == server.requests[0] for request in server.requests)


def test_retries_stop_at_the_budget():
    with ChatServer([text_reply("", cost=0.6)] * 2) as server, pytest.raises(EpisodeOverBudget):
        talk(server.url)


def test_an_agent_that_says_nothing_gets_a_turn_without_calls():
    thinking = text_reply(None, finish_reason="length")
    with ChatServer([*[text_reply("")] * 3, thinking, text_reply("hi")]) as server:
        assert [turn.text for turn in talk(server.url, 3)] == ["", "", "hi"]


def test_retry_after_is_honoured():
    times = []

    def limited(request):
        times.append(time.monotonic())
        return error_reply(429, retry_after="0.2") if len(times) == 1 else text_reply("hi")

    with ChatServer([limited] * 2) as server:
        talk(server.url)
    assert times[1] - times[0] >= 0.2


def test_a_wait_of_hours_is_a_fault():
    reply = error_reply(429, retry_after=formatdate(time.time() + 7200, usegmt=True))
    with ChatServer([reply]) as server, pytest.raises(Fault, match="try again in"):
        talk(server.url)


def test_lasting_failure_is_a_fault():
    with ChatServer([error_reply(500)] * 3) as server, pytest.raises(Fault, match="after try 3"):
        talk(server.url, retries=2)
    assert costs() == []


def test_keep_alive_bytes_do_not_defeat_the_time_out():
    slow = replace(text_reply("late"), delay=30)
    with ChatServer([slow]) as server, pytest.raises(Fault, match="timeout_seconds"):
        talk(server.url, retries=0, timeout_seconds=0.2)


def test_a_broken_connection_is_retried():
    torn = replace(text_reply("torn"), headers={"Content-Length": "9999"})
    with ChatServer([torn, text_reply("whole")]) as server:
        assert talk(server.url)[0].text == "whole"


@pytest.mark.parametrize(
    ("reply", "cure"),
    [
        (error_reply(402), "credit"),
        (error_reply(402, inside_200=True), "credit"),
        (Reply({"error": {"code": "insufficient_quota", "message": "no"}}, 429), "credit"),
        (error_reply(401), "OPENAI_API_KEY"),
        (error_reply(403), "OPENAI_API_KEY"),
        (error_reply(400, "a/model is not a valid model ID"), "--model"),
        (Reply("<html>\nNot found\n</html>", 404), "--base-url"),
    ],
)
def test_what_only_the_user_can_mend_is_not_retried(reply, cure):
    with ChatServer([reply]) as server, pytest.raises(UserError, match=cure) as caught:
        talk(server.url)
    assert "\n" not in str(caught.value)


def test_a_refusal_in_mid_episode_is_a_fault():
    with ChatServer([text_reply("hi"), error_reply(400)]) as server, pytest.raises(Fault):
        talk(server.url, 2)


@pytest.mark.parametrize(
    "error",
    [
        {"code": 400, "message": "This endpoint's maximum context length is 8192 tokens."},
        {"code": "context_length_exceeded", "message": "Too much."},
        {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}},
    ],
)
def test_a_full_context_is_the_last_turn(error):
    with ChatServer([Reply({"error": error}, 400)]) as server:
        assert talk(server.url)[0].last


def test_each_key_goes_only_to_its_own_server(monkeypatch):
    monkeypatch.setenv("OPENROUTER_API_KEY", KEY)
    with ChatServer([text_reply("hi")] * 3) as server:
        talk(server.url)
        monkeypatch.setenv("OPENAI_API_KEY", "other")
        talk(server.url + "/chat/completions/")
        monkeypatch.setattr(api, "OPENROUTER_URL", server.url)
        talk(None)
    sent = [headers.get("authorization") for headers in server.headers]
    assert sent == [None, "Bearer other", f"Bearer {KEY}"]


def test_openrouter_needs_its_key_at_once(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with pytest.raises(UserError, match="OPENROUTER_API_KEY"):
        api.Endpoint("a/model", None, ApiSettings())


@pytest.mark.parametrize(
    "url",
    [
        "",
        "localhost:8000",
        "ftp://localhost",
        "http://",
        "http://[",
        "http://localhost:port",
        "http://127.0.0.999/v1",
        f"http://me:{KEY}@localhost",
        f"http://localhost?key={KEY}",
    ],
)
def test_a_bad_url_is_refused_at_once(url):
    with pytest.raises(UserError, match="--base-url") as caught:
        api.Endpoint("a/model", url, ApiSettings())
    assert KEY not in str(caught.value)


def test_an_echoed_key_goes_nowhere(monkeypatch, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    caplog.set_level(logging.DEBUG)
    script = [
        tool_reply(("read_file", {"path": KEY}), text=KEY),
        error_reply(400, f"context length exceeded for {KEY}"),
        error_reply(401, "x" * 285 + KEY),
    ]
    with ChatServer(script) as server:
        turns = talk(server.url, 2)
        with pytest.raises(UserError) as caught:
            talk(server.url)
    shown = [repr(turns), caplog.text, COSTS.read_text(), *traceback.format_exception(caught.value)]
    assert KEY[:12] not in "".join(shown)
    assert caught.value.__context__ is None
