"""`nestrl serve`, through OpenAI's own client."""

import json
import math
import re
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import openai
import pytest

import nestrl
from call_logs import save_student
from nestrl.serving import serve
from nestrl.serving.chat import ChatRequest
from nestrl.serving.predictor import Predictor
from nestrl.serving.serve import KEY_NAME, key_for
from nestrl.tuning.data.examples import read_examples
from nestrl.tuning.data.files import read_table
from served_students import served
from tuned_students import LABELS, SECRET, SUE, TOM, bare_student, own_tools, scored
from tutorials import ROOT, commands, run


def ask(client, content, **more):
    messages = [{"role": "user", "content": content}]
    return client.chat.completions.create(model="any", messages=messages, **more)


@pytest.mark.slow
@pytest.mark.parametrize("student", ["labelled", "with_tools"])
def test_the_openai_client_gets_the_answers_that_were_scored(student, request):
    tuned = request.getfixturevalue(student)
    rows = scored(tuned)
    assert len({row["answer"] for row in rows}) > 1
    with served(tuned.run_dir, home=tuned.run_dir.parent) as client, ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda row: ask(client, row["prompt"]).choices[0], rows))
        assert [model.id for model in client.models.list()] == [tuned.run_dir.name]
    assert [reply.message.content for reply in replies] == [row["answer"] for row in rows]
    wanted = pytest.approx([row["confidence"] for row in rows], abs=1e-3)
    assert [reply.confidence for reply in replies] == wanted


def test_streams_parts_logprobs_and_usage(labelled):
    row = scored(labelled)[0]
    parts = [{"type": "text", "text": line} for line in row["prompt"].split("\n")]
    fields = dict(
        line.upper().split(": ")[:1] + line.split(": ")[1:] for line in row["prompt"].split("\n")
    )
    idle = {"n": 1, "stop": "\n", "response_format": {"type": "text"}, "presence_penalty": 0}
    with served(labelled.run_dir) as client:
        whole = ask(client, parts, logprobs=True, temperature=2, max_tokens=30, **idle)
        *chunks, last = ask(
            client, json.dumps(fields), stream=True, stream_options={"include_usage": True}
        )
    (choice,) = whole.choices
    assert choice.message.content == row["answer"]
    assert math.exp(choice.logprobs.content[0].logprob) == pytest.approx(choice.confidence)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == row["answer"]
    assert (chunks[-1].choices[0].finish_reason, last.usage) == ("stop", whole.usage)
    assert chunks[-1].choices[0].confidence == pytest.approx(choice.confidence)
    assert 0 < whole.usage.completion_tokens < whole.usage.total_tokens


def test_bad_requests_get_openais_errors(labelled):
    def body(content="a", **more):
        return json.dumps({"messages": [{"role": "user", "content": content}], **more})

    cases = [
        ("{", 400, "JSON"),
        ("[" * 100_000, 400, "JSON"),
        ("{}", 400, "messages: missing"),
        (body(" "), 400, "no user message"),
        (body([{"type": "image_url"}]), 400, "send only text"),
        (body('{"subject": "a"}'), 400, "lacks 'body'"),
        (body(n=2), 400, "one answer"),
        (body(tools=[{}]), 400, "tools"),
        (body(response_format={"type": "json_object"}), 400, "response_format"),
        (body(tool_choice="required"), 400, "tool_choice"),
        (body(logit_bias={"7": -100}), 400, "logit_bias"),
        (body(logprobs=True, top_logprobs=3), 400, "top_logprobs"),
        (body(guided_choice=["yes", "no"]), 400, "guided_choice"),
        (body(max_completion_tokens=1), 400, "max_completion_tokens"),
        (body(stop=["+", "|"]), 400, "stop"),
        (body(messages=[{"role": "assistant", "content": "It is"}]), 400, "end with the user's"),
        (body("a" * serve.MAX_BODY_BYTES), 413, "1,000,000 bytes"),
    ]
    with served(labelled.run_dir) as client, httpx.Client(base_url=client.root) as http:
        for content, status, said in cases:
            reply = http.post("/v1/chat/completions", content=content)
            assert (reply.status_code, said in reply.json()["error"]["message"]) == (status, True)
        with pytest.raises(openai.NotFoundError):
            client.models.retrieve("another")
        assert http.get("/v2").json()["error"]["type"] == "invalid_request_error"
        with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
            client.responses.create(model="any", input="cat")
        for header in ({"Origin": "https://page.example"}, {"Host": "page.example"}):
            assert http.get("/v1/models", headers=header).status_code == 403
        assert ask(client, "cat " * 100_000).usage.prompt_tokens < 800


@pytest.mark.parametrize("inputs", [("prompt",), ("system", "prompt"), ("prompt", "system")])
def test_a_chat_is_served_with_the_prompt_that_it_had_in_training(inputs):
    chats = [
        [("system", "Be a vet."), ("user", "He limps."), ("assistant", "Who?"), ("user", "Rex")],
        [("user", "She purrs."), ("assistant", "Who?"), ("user", "Rex")],
        [("developer", "Be brief."), ("user", "It barks.")],
        [("user", '{"sound": "miaow"}')],
    ]
    chats = [[{"role": role, "content": said} for role, said in chat] for chat in chats]
    answers = [{"role": "assistant", "content": pet} for pet in ("dog", "cat") * 2]
    rows = [json.dumps({"messages": [*c, a]}) for c, a in zip(chats, answers, strict=True)]
    Path("chats.jsonl").write_text("\n".join(rows))
    trained = read_examples(Path("chats.jsonl"), inputs, "answer", max_characters=99).rows
    bare_student("nano-small", inputs=inputs)
    predictor = Predictor("bare", None, "cpu", "runs", False)
    prompts = [ChatRequest(messages=chat).question(predictor) for chat in chats]
    assert prompts == [row.prompt for row in trained]
    assert "He limps.\nassistant: Who?\nuser: Rex" in prompts[0]
    with pytest.raises(nestrl.UserError, match="logprobs: only a student with labels"):
        ChatRequest(messages=chats[0], logprobs=True).question(predictor)


def test_sigterm_stops_the_command_while_a_body_is_half_sent(labelled):
    command = [sys.executable, "-m", "nestrl", "serve", labelled.run_dir, "--port=0", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server, socket.socket() as slow:
        try:
            url = json.loads(server.stdout.readline())["url"]
            with openai.OpenAI(base_url=url, api_key="unused") as client:
                assert ask(client, "cat").choices[0].message.content in LABELS
            slow.settimeout(60)
            slow.connect(("127.0.0.1", httpx.URL(url).port))
            slow.sendall(
                b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\n"
                b"Content-Length: 90\r\nExpect: 100-continue\r\n\r\n"
            )
            assert b"100 Continue" in slow.recv(999)
            slow.sendall(b'{"messages":')
            server.send_signal(signal.SIGTERM)
            assert b"503" in slow.recv(999)
            assert server.wait(60) == 130
        finally:
            server.kill()


def test_requests_are_batched_and_health_answers_meanwhile(labelled, monkeypatch):
    sizes, busy, go = [], threading.Event(), threading.Event()

    class Held(Predictor):
        def answer(self, prompts):
            sizes.append(len(prompts))
            busy.set()
            assert go.wait(60)
            return super().answer(prompts)

    monkeypatch.setattr(serve, "MAX_WAITING", 5)
    with served(labelled.run_dir, kind=Held) as client, ThreadPoolExecutor(6) as pool:
        asked = [pool.submit(ask, client, "cat")]
        assert busy.wait(60)
        asked += [pool.submit(ask, client, "red") for _ in range(5)]
        while httpx.get(f"{client.root}/health").json()["waiting"] < 5:
            assert not any(request.done() for request in asked)
        with pytest.raises(openai.RateLimitError):
            ask(client, "one too many")
        go.set()
        assert all(request.result().choices[0].message.content in LABELS for request in asked)
    assert sizes == [1, 5]


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_another_host_is_refused_first_of_all_unless_there_is_a_key(host):
    """The run does not exist, so nothing listens even if the refusal fails."""
    with pytest.raises(nestrl.UserError, match=KEY_NAME):
        run(["nestrl", "serve", "no-such-run", "--host", host])
    Path(".env").write_text(f"{KEY_NAME}=k3y")
    assert key_for(host).get_secret_value() == "k3y"


def test_a_key_is_asked_for_and_never_shown(labelled, capfd):
    Path(".env").write_text(f"{KEY_NAME}={SECRET}")
    with served(labelled.run_dir, key=SECRET) as client:
        assert ask(client, "cat").choices[0].message.content in LABELS
        with pytest.raises(openai.AuthenticationError) as refused:
            ask(client.with_options(api_key=SECRET[:-1]), "cat")
        assert httpx.get(f"{client.root}/v1/models?key={SECRET}").status_code == 401
        assert httpx.get(f"{client.root}/health").status_code == 200
    assert SECRET[:-1] not in f"{refused.value} {client.log} {capfd.readouterr()}"


def test_a_busy_port_names_the_cure(labelled):
    words = ["nestrl", "serve", str(labelled.run_dir)]
    with (
        socket.create_server(("127.0.0.1", 0)) as taken,
        pytest.raises(nestrl.UserError, match="another --host or --port"),
    ):
        run(words, "--port", taken.getsockname()[1])


def test_tools_are_live_and_an_outage_is_no_answer(with_tools):
    tools, state = own_tools(), Path("state")
    with served(with_tools.run_dir, tools=tools) as client:
        assert ask(client, TOM).choices[0].message.content == "cat"
        state.write_text("down for Tom")
        with pytest.raises(openai.InternalServerError) as failed:
            ask(client, TOM, stream=True)
        assert (failed.value.status_code, failed.value.code) == (502, "tool_outage")
        assert failed.value.response.headers["x-should-retry"] == "false"
        assert ask(client, SUE).choices[0].message.content == "dog"
        state.write_text("all dogs")
        assert ask(client, TOM).choices[0].message.content == "dog"
    assert "ConnectionError: [secret]" in client.log[0]


def test_the_tutorial(served_home, capsys, tmp_path):
    page = (ROOT / "docs/start/tutorial-tune.md").read_text()
    client_code, signature = re.findall(r"```python\n(.*?)```", page, re.S)
    assert signature in (ROOT / "examples/tune/tools.py").read_text()
    home, small = ["--home", str(served_home)], ["--student", save_student(tmp_path / "student")]
    limits = "max_sealed_rows=2 fit_tokens=0 labels.max_tokens=1 answers.max_tokens=1 encoder="
    for setting in f"{limits} grpo_steps=0 reward.steps=1 reward.max_tokens=4".split():
        small += ["--set", f"tune.{setting}"]
    shrunk = {"tune": [*small, "--set", "workers=0"], "predict": [], "export": []}
    results = []
    for words in commands("tutorial-tune.md"):
        if words[0] == "llama-server":
            assert Path(words[2]).is_file()
        elif words[1] == "serve":
            with served(words[2], home=served_home) as client:
                exec(client_code.replace("http://127.0.0.1:8000", client.root), {})
        else:
            results.append(run(words, *home, *shrunk[words[1]]))
    dry, chats, gguf, labels, one, many, rewarded, with_tool, ticket, adapter, by_adapter = results
    assert (dry["rows"], dry["scorer"], capsys.readouterr().out.count("\n")) == (150, "calls", 1)
    assert {tune["outcome"] for tune in (chats, labels, rewarded, with_tool)} == {"trained"}
    assert one["prediction"] in labels["labels"]
    assert many["rows"] == len(read_table(Path("routed.csv")).places) == 5
    assert (gguf["same_answers"], adapter["same_answers"]) == (2, 2)
    assert "a search solved 93 of 93 training rows, with job_status" in with_tool["notes"]
    assert {ticket["prediction"], by_adapter["prediction"]} <= set(with_tool["labels"])
