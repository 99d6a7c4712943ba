"""The writer: its syntax, its demonstrations, and the shipped weights."""

import asyncio
import random
import re
import string
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import nestrl
from nestrl.agent_env.context import open_run
from nestrl.agent_env.tools import TOOLS
from nestrl.agents.dialogue import Dialogue, agent_syntax
from nestrl.agents.role import as_trained
from nestrl.agents.scripted import writes
from nestrl.agents.writing import alternatives, demonstration
from nestrl.console.progress import Silent
from nestrl.outer.checkpoints import SHIPPED_AGENTS, for_students
from nestrl.outer.drills import baseline_drill, example_drill
from nestrl.outer.sft_traces import sft_batches
from nestrl.outer.warm_start import warm_start_recipe
from nestrl.rollouts.tokenizer import load_tokenizer
from nestrl.store.documents import parse_toml, read_document
from nestrl.store.home import Home, read_manifest
from nestrl.store.models import SHIPPED
from nestrl.tasks.catalog import find_task
from nestrl.tasks.grammar.procedures import procedure_of
from nestrl.types.records import Message, ToolCall
from nestrl.types.task import Constraints

WRITER = nestrl.load_settings("writer", {"workers": 0})
SHOWN = "Tools: pay(who)\n\nPay Ann.\npay(who=Ann) -> 7\nAnswer: 7\n"


@given(st.text(string.ascii_letters + string.punctuation + " \t\né"))
def test_a_file_reads_back_as_it_was_written(smollm, content):
    syntax = agent_syntax(smollm, TOOLS, "writer")
    for call in (
        ToolCall("write_file", {"path": "data.py", "content": content}),
        ToolCall("edit_file", {"path": "data.py", "old": content, "new": "a, b\n"}),
    ):
        tokens = syntax.write(call)
        assert syntax.parse(tokens) == [call]
        assert [token in syntax.stop for token in tokens].index(True) == len(tokens) - 1


def test_a_file_that_the_turn_cut_off_is_not_written(smollm):
    syntax = agent_syntax(smollm, TOOLS, "writer")
    tokens = syntax.write(ToolCall("write_file", {"path": "data.py", "content": "a = 1\nb = 2\n"}))
    assert "longer than a turn" in syntax.parse(tokens[:-3])[0].error


def configs(baselines):
    replies = {"get_examples": SHOWN, "get_baseline_scores": baselines}
    for seed in range(400):
        script = demonstration(random.Random(seed), Constraints())
        call = next(script)
        while call.args.get("path") != "config.toml":
            call = script.send(replies.get(call.name, "ok"))
        if not call.id:
            yield parse_toml(call.args["content"])


@pytest.mark.parametrize("baselines", ["small 0.50, large 0.00", "small 0.00, large 0.50"])
def test_a_demonstration_favours_no_student_and_no_rate(baselines):
    written = list(configs(baselines))
    students = Counter(config["student"] for config in written)
    rates = Counter(config["optim"]["lr"] for config in written)
    assert 0.42 < students["small"] / len(written) < 0.58
    assert len(rates) == 4 and max(rates.values()) / len(written) < 0.32


def test_demonstrations_end_valid_and_slips_are_not_learnt(smollm, served_home):
    plan = {
        "warm_start": {"steps": 10, "drills": 0},
        "tasks.splits": {"dev": 16, "hidden": 8, "sealed": 8},
    }
    with open_run(Home(served_home), nestrl.load_settings(WRITER, plan), "warm", Silent()) as ctx:
        traces = [trace for batch in asyncio.run(sft_batches(ctx)) for trace in batch]
    tokenizer, mended = load_tokenizer(smollm), Counter()
    for trace in traces:
        whole = tokenizer.decode(trace.tokens)
        learnt = tokenizer.decode([trace.tokens[at] for at in trace.sampled])
        mended.update(re.findall(r"Result: failed: (\w+)", whole))
        assert (
            whole.count("submit_job()") == whole.count("failed: ") + 1 <= 4
            and "VALUES" not in whole
        )
        # An edit quotes the line that it replaces.
        assert all(int(steps) <= 24 for steps in re.findall(r"steps = (\d+)(?![\d,])", learnt))
        assert learnt.count("write_file(first.py)") == 1
    assert mended["config"] and mended.keys() - {"config"}


def test_a_drill_swaps_words_and_its_file_still_makes_its_example(smollm):
    task, tokenizer, prompts = find_task("generated:1003", WRITER.tasks), load_tokenizer(smollm), []
    for seed in range(8):
        trace = example_drill(task, task, smollm, random.Random(seed))
        prompts.append(re.search(r'"(.*)"\n', tokenizer.decode(trace.tokens))[1])
        learnt = tokenizer.decode([trace.tokens[at] for at in trace.sampled])
        template = re.search(r'return f"(.*)", ', learnt)[1]
        pattern = re.sub(r"\\\{draw.*?\\\}", lambda _: r"\w+", re.escape(template))
        assert learnt.startswith("write_file(")
        assert re.fullmatch(re.sub(r"\\[{}]", "", pattern), prompts[-1])
    assert {"chart" in prompt for prompt in prompts} == {True, False}


def test_a_baseline_drill_names_the_higher_score_and_makes_no_choice(smollm):
    task, tokenizer, higher = find_task("generated:1003", WRITER.tasks), load_tokenizer(smollm), []
    for seed in range(20):
        text = tokenizer.decode(baseline_drill(task, smollm, random.Random(seed)).tokens)
        scores = dict(re.findall(r"(small|large) (\d\.\d\d)", text))
        found = re.search(r"higher baseline: (\w+)\. The lower baseline: (\w+)\.$", text)
        assert scores[found[1]] >= scores[found[2]] and found[1] != found[2]
        higher.append(found[1])
    assert set(higher) == {"small", "large"}


def test_forks_teach_every_value_of_a_choice_once_whichever_was_drawn(smollm):
    tokenizer, limits = load_tokenizer(smollm), Constraints(max_steps=18)
    for steps, rate in ((18, 0.01), (8, 0.0003)):
        content = f"steps = {steps}\noptim.lr = {rate}\n"
        call, dialogue = writes({"config.toml": content})[0], Dialogue(smollm, role="writer")
        dialogue.hear([Message("user", "Go.")])
        forks = dialogue.choose(call, alternatives(call, limits))
        own, *taught = (
            tokenizer.decode([trace.tokens[at] for at in trace.sampled])
            for trace in (dialogue.trace, *forks)
        )
        assert taught == ["18", "8", "003\n", "01\n", "03\n", "1\n"]
        assert own == "write_file(config.toml)\nsteps = \noptim.lr = 0.0"
        assert tokenizer.decode(dialogue.trace.tokens).endswith(content)


def test_the_shipped_warm_start_is_the_profiles(served_home):
    with open_run(Home(served_home), WRITER, "warm", Silent()) as ctx:
        recipe = warm_start_recipe(ctx)
    assert recipe == read_document(SHIPPED / "agent-writer-warm-start" / "warm_start.json")


def test_each_shipped_agent_brings_its_role_to_any_profile():
    writer = as_trained(nestrl.load_settings("cpu"), SHIPPED_AGENTS["writer"]).agent
    assert (writer.scaffold, writer.max_context_tokens) == ("blank", 2600)
    assert as_trained(WRITER, SHIPPED_AGENTS["trained"]).agent.scaffold == "starter"


def test_the_writer_meets_real_students_as_its_last_stage_left_it():
    writer, trained = SHIPPED_AGENTS["writer"], SHIPPED_AGENTS["trained"]
    real = nestrl.load_settings("cpu")
    assert for_students(writer, WRITER) == for_students(writer, nestrl.load_settings()) == writer
    assert for_students(trained, real) == trained
    assert (finished := for_students(writer, real)) != writer
    assert as_trained(real, finished).agent.scaffold == "blank"


def test_the_inferrer_trains_a_student_on_a_written_family(served_home, quick):
    result = nestrl.episode("room_booking", agent="inferrer", settings=quick, home=served_home)
    assert result.attempts == 1 and result.post > result.best_pre + 0.2


@pytest.mark.parametrize(
    "agent", ["writer", str(SHIPPED / "agent-writer-finished")], ids=["nano", "real"]
)
def test_the_shipped_writer_writes_an_unseen_familys_procedure(agent, smollm, served_home):
    # In fp32, so that every processor writes the same job.
    changes = {"precision": "fp32", "agent": {"role": "mender", "temperature": 0}}
    settings = nestrl.load_settings(WRITER, changes)
    result = nestrl.episode("generated:100", agent=agent, settings=settings, home=served_home)
    assert read_manifest(result.run_dir)["scaffold"] == "blank"
    assert set(result.changed_files) > {"config.toml", "data.py", "rubric.py", "tools.py"}
    assert (result.outcome, result.student) == ("trained", "small")
    written = (result.run_dir / "workspace" / "first.py").read_text()
    steps = procedure_of(100)["steps"]
    assert re.findall(r'call\("(\w+)"', written) == [step["tool"] for step in steps]
    assert not nestrl.replay(result.run_dir, home=served_home).differences
