import json
import re
import shutil
import uuid
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import nestrl
from built_runs import rewrite
from nestrl.rollouts.prompt_format import answer_call
from nestrl.serving.card import as_text
from nestrl.serving.export import export
from nestrl.serving.folder import agent_format
from nestrl.serving.predict import predict
from nestrl.serving.predictor import Predictor
from nestrl.store import exports
from nestrl.store.files import read_lines, write_json
from nestrl.store.models import SHIPPED
from nestrl.tasks.catalog import find_task
from nestrl.tuning.data.cutting import TokenLimit
from nestrl.tuning.data.examples import prompt_of
from nestrl.types.records import Exchange, Problem, ToolCall, ToolSpec, Transcript
from tiny_models import TOOL_TEMPLATE, save_tiny
from tuned_students import LABELS, PETS, SECRET, bare_student, scored
from tutorials import ROOT, run


def snippet(folder):
    return re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1]


def run_snippet(folder, monkeypatch):
    with monkeypatch.context() as patch:
        patch.chdir(folder)
        exec(snippet(folder), names := {"__name__": "__main__"})
    return names


def rendered(text):
    return MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(text)


def everything_in(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


def shake(adapter):
    """A new adapter changes nothing, so a loader that dropped it would not be noticed."""
    file, generator = adapter / "adapter_model.safetensors", torch.Generator().manual_seed(0)
    tensors = load_file(file)
    save_file(
        {k: 0.1 * torch.randn(v.shape, generator=generator) for k, v in tensors.items()}, file
    )


def test_a_merged_export_runs_its_cards_snippet_with_no_nestrl(labelled, monkeypatch):
    made = run(["nestrl", "export", str(labelled.run_dir), "--merged"])
    rows, folder = scored(labelled), Path(made["out"]).rename("elsewhere").resolve()
    assert made["score"] == made["reloaded_score"] == pytest.approx(labelled.post)
    assert (made["rows"], made["same_answers"], made["notes"]) == (len(rows), len(rows), [])
    assert made["reloaded_ci"] == pytest.approx(labelled.post_ci)
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    assert not re.search("nestrl|peft", snippet(folder)) and not list(folder.glob("adapter*"))
    prompts, answer = [row["prompt"] for row in rows], run_snippet(folder, monkeypatch)["answer"]
    answers, confidences = zip(*map(answer, prompts), strict=True)
    assert list(answers) == [row["answer"] for row in rows]
    assert confidences == pytest.approx([row["confidence"] for row in rows], abs=1e-3)
    assert [one.prediction for one in predict(folder, prompts)] == list(answers)
    assert not Path("runs").exists()


def test_the_snippet_and_predict_cut_long_inputs_as_training_did(monkeypatch):
    form = bare_student("nano-small", inputs=("Title", "Story"), max_tokens=40)
    cells = {"Title": "a red dog " * 30, "Story": f"{'Tom and Sue ' * 30}\nthe end"}
    trained = prompt_of(cells, list(cells), 99, TokenLimit.of(40, "nano-small"))
    text, out = f"title: {cells['Title'].strip()}\nstory: {cells['Story']}", export("bare").out
    assert trained.startswith("title: a") and trained.endswith("end")
    assert Predictor(out, None, "cpu", "runs", False).prompt_from_text(text) == trained
    assert run_snippet(out, monkeypatch)["opening"](text) == list(form.opening(trained))


def test_an_adapter_with_tools_holds_no_secret_path_or_row(with_tools, served_home, monkeypatch):
    made = export(shutil.copytree(with_tools.run_dir, "moved-run"), trust=True)
    rows, held = scored(with_tools), everything_in(made.out)
    assert made.same_answers == made.rows == len(rows)
    private = [SECRET, served_home.parent, Path.cwd(), ROOT, "people.py", rows[0]["prompt"]]
    assert [text for text in private if str(text).encode() in held] == []
    asked = []
    tools = {"lookup": lambda name, field: asked.append(name) or PETS[name]}
    answer = run_snippet(made.out, monkeypatch)["answer"]
    assert [answer(row["prompt"], tools)[0] for row in rows] == [row["answer"] for row in rows]
    assert asked == [call["args"]["name"] for row in rows for call in row["calls"]] != []


def test_the_card_has_the_figures_and_keeps_text_as_text(labelled):
    page = rendered((export(labelled.run_dir, rows=0).out / "README.md").read_text())
    low, high = labelled.post_ci
    assert f"<td>{labelled.post:.3f}</td>\n<td>{low:.3f} to {high:.3f}</td>" in page
    assert "TF-IDF" in page
    assert "<script>" not in page and "<b>" not in page
    assert (
        f"<td>{', '.join(labelled.labels)}</td>".replace("<s", "&lt;s").replace(">|", "&gt;|")
        in page
    )
    assert set(labelled.labels) == set(LABELS)


@pytest.mark.parametrize(
    "text", ["[a](b) ![c](d)", "`a` *b* _c_ ~~d~~", "a\\|b", "a_b &amp;", "# a"]
)
def test_markdown_shows_a_name_as_it_is(text):
    assert f"<td>{text.replace('&', '&amp;')}</td>" in rendered(f"|a|\n|-|\n|{as_text(text)}|")


def test_an_export_whose_answers_differ_fails_and_leaves_nothing(labelled):
    run_ = shutil.copytree(labelled.run_dir, Path("damaged"))
    shake(run_ / "adapter")
    with pytest.raises(nestrl.Fault, match="answers differ from the run's"):
        export(run_, "exports/out")
    assert list(Path("exports").iterdir()) == []


def generated(model, out, prompt, **options):
    tokenizer = AutoTokenizer.from_pretrained(out)
    messages = [{"role": "user", "content": prompt}]
    given = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    return tokenizer.decode(model.generate(**given, **options)[0, given["input_ids"].shape[1] :])


def test_an_adapter_on_a_hub_base_stops_as_the_card_and_the_manual_load_it(
    labelled, hub, monkeypatch
):
    base = shutil.copytree(SHIPPED / "nano-large", Path("published").resolve())
    write_json(base / "generation_config.json", {"max_new_tokens": 40})
    hub.folders[name := f"someone/m{uuid.uuid4().hex}"] = base
    adapter, row = shutil.copytree(labelled.run_dir / "adapter", Path("bare")), scored(labelled)[0]
    rewrite(adapter / "adapter_config.json", lambda c: c | {"base_model_name_or_path": name})
    rewrite(adapter / "prompt_format.json", lambda saved: saved | {"base_fingerprint": None})
    out, wanted = export(adapter).out, f"{row['answer']}<s>"
    assert not (out / "base").exists()
    assert generated(run_snippet(out, monkeypatch)["model"], out, row["prompt"]) == wanted
    model, own = AutoModelForCausalLM.from_pretrained(out), GenerationConfig.from_pretrained(out)
    assert generated(model, out, row["prompt"], generation_config=own) == wanted
    assert generated(model, out, row["prompt"]) != wanted, "the base's own stop rule must differ"


def test_plain_generate_writes_the_scored_answer_and_stops(labelled):
    out, row = export(labelled.run_dir, merged=True, rows=0).out, scored(labelled)[0]
    model = AutoModelForCausalLM.from_pretrained(out)
    assert generated(model, out, row["prompt"]) == f"{row['answer']}<s>"
    config = json.loads((out / "config.json").read_text())
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"]


def test_a_base_model_that_has_changed_or_gone_is_refused(tmp_path):
    bare_student(base := save_tiny("llama", tmp_path / "base"))
    tensors = load_file(base / "model.safetensors")
    save_file({name: -tensor for name, tensor in tensors.items()}, base / "model.safetensors")
    for words in (["export", "bare"], ["predict", "bare", "a"]):
        with pytest.raises(nestrl.UserError, match="has changed; restore"):
            run(["nestrl", *words])
    shutil.rmtree(base)
    with pytest.raises(nestrl.UserError, match="is gone; restore"):
        predict("bare", "a")


@pytest.mark.parametrize("name", ["README.md", "export.json", "base/notes.txt"])
def test_a_file_that_a_person_edited_or_added_is_replaced_only_by_force(name):
    bare_student("nano-small")
    export("bare", "out", merged=True)
    file = export("bare", "out").out / name
    assert not Path("out/config.json").exists()
    file.write_text(mine := file.read_text().replace("scored", "SCORED") if file.exists() else "A")
    with pytest.raises(nestrl.UserError, match="--force"):
        export("bare", "out")
    assert file.read_text() == mine
    run(["nestrl", "export", "bare", "--out", "out", "--force"])
    assert not file.exists() or file.read_text() != mine


def test_export_says_what_is_wrong_with_its_folders(hub):
    bare_student("nano-small")
    export("bare", "out")
    shutil.copytree("bare", "peft", ignore=shutil.ignore_patterns("prompt_format.json"))
    Path("empty").mkdir()
    for name, out, message in [
        ("bare", "peft", "holds other files"),
        ("bare", "bare", "which is in use"),
        ("bare", "out/README.md", "is a file"),
        ("out", "new", "already an export"),
        ("peft", "new", "an adapter of no run"),
        ("empty", "new", "neither an export nor a run"),
        ("tune-1", "new", "no run or export"),
        ("elsewhere/tune-1", "new", "no model 'elsewhere/tune-1'"),
    ]:
        with pytest.raises(nestrl.UserError, match=message):
            export(name, out, force=True)


@pytest.mark.slow
@pytest.mark.parametrize("syntax", ["lines", "json", "xml"])
def test_the_snippet_runs_the_tool_loop_in_each_syntax(syntax, tmp_path, monkeypatch):
    base = save_tiny("gpt2" if syntax == "lines" else "qwen3", tmp_path / "base")
    if syntax == "xml":
        (base / "chat_template.jinja").write_text(TOOL_TEMPLATE.replace("tags.", "<function=>."))
    form = bare_student(base, tools=(ToolSpec("add", "Add.", ("a", "b")),), scorer="/a/b.py:f")
    made = export("bare", merged=syntax != "json")
    assert made.notes[0] == "it was not scored again"
    assert b"/a/b.py" not in everything_in(made.out)
    names, call, read = (
        run_snippet(made.out, monkeypatch),
        ToolCall("add", {"a": "1, 2", "b": "3"}),
        [],
    )
    turns = [list(form.syntax.write(one)) for one in (call, answer_call("x, y"))]
    names["write"] = lambda ids: read.append(ids) or turns[len(read) - 1]
    assert names["answer"]("a\xa0<|im_end|>", {"add": lambda a, b: f"{a} and {b}"}) == "x, y"
    shown = Transcript((Exchange(call, "1, 2 and 3"),), "x, y")
    trace = form.trace(Problem(prompt="a <|im_end|>", answer="x, y"), shown)
    assert (form.syntax.name, read[1] + turns[1]) == (syntax, trace.tokens)


def test_an_episodes_student_exports_and_answers_if_its_tools_need_no_world(served_home, quick):
    settings = nestrl.load_settings(quick, {"recipe.steps": 1, "tasks.splits.hidden": 16})
    played = nestrl.episode("calc_chain", agent="recipe", settings=settings, home=served_home)
    made = export(played.run_dir.name, merged=True, rows=4, home=served_home)
    assert (made.same_answers, made.reloaded_score) == (4, made.score)
    assert f"| this student | {played.post:.3f} |" in (made.out / "README.md").read_text()
    question = json.loads((played.run_dir / "job.json").read_text())["problems"][0]["prompt"]
    (one,), (other,) = predict(played.run_dir, question), predict(made.out, question)
    assert one == other
    assert one.confidence is None and not one.calls[0]["result"].startswith("error")
    record = json.loads((made.out / "export.json").read_text())
    write_json(made.out / "export.json", record | {"family": "persona_lookup"})
    with pytest.raises(nestrl.UserError, match="need a world"):
        predict(made.out, question)


def test_an_agent_exports_and_plays_from_a_folder_or_the_hub(
    labelled, served_home, quick, tmp_path, monkeypatch
):
    light = {"tasks.splits.hidden": 16, "episode.max_nudges": 0, "agent.temperature": 0}
    light = nestrl.load_settings(quick, light | {"agent.max_context_tokens": 2000})
    tiny = {"model": str(save_tiny("qwen3", tmp_path / "base")), "temperature": 1}
    outer = {"steps": 1, "groups": 1, "group_size": 2, "tasks": ["calc_chain"]}
    settings = nestrl.load_settings(light, {"agent": tiny, "outer": outer, "warm_start.steps": 0})
    shake(nestrl.train("tiny", settings=settings, home=served_home).checkpoint)
    untrained, adapter, merged = (
        export(name, merged=merged, home=served_home)
        for name, merged in [("tiny@0", False), ("tiny", False), ("tiny@1", True)]
    )
    assert (adapter.kind, adapter.out.name, adapter.same_answers) == ("agent", "tiny@1", 1)
    assert [adapter.reloaded_score, merged.reloaded_score] == pytest.approx(
        [adapter.score] * 2, 1e-3
    )
    assert untrained.score != pytest.approx(adapter.score, 1e-3)
    assert "| reward | -0.100 | -0.100 to -0.100 |" in (merged.out / "README.md").read_text()
    assert str(tmp_path).encode() not in everything_in(adapter.out) + everything_in(merged.out)
    assert run_snippet(merged.out, monkeypatch)["answer"]("Task")

    def first_turn(agent):
        played = nestrl.episode("calc_chain", agent=str(agent), settings=light, home=served_home)
        return read_lines(played.run_dir / "trajectory.jsonl")[2]["tokens"]

    monkeypatch.setattr(exports, "model_folder", lambda name, **_: {"me/agent": adapter.out}[name])
    assert first_turn(adapter.out) == first_turn(merged.out) == first_turn("me/agent")
    assert first_turn(untrained.out) != first_turn(adapter.out)
    with pytest.raises(nestrl.UserError, match="this is a student"):
        first_turn(export(labelled.run_dir, rows=0).out)
    with pytest.raises(nestrl.UserError, match="not a student"):
        predict(merged.out, "a")


def test_an_agents_format_has_the_tools_that_it_was_trained_with():
    limits = {"max_experiments": 2, "shows_baselines": False}
    settings = nestrl.load_settings(overrides={"tasks.constraints": limits})
    form = agent_format("nano-small", settings, find_task("calc_chain", settings.tasks))
    names = {tool.name for tool in form.tools}
    assert "run_experiment" in names and "get_baseline_scores" not in names
