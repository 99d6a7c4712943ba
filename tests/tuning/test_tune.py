import csv
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import nestrl
from chat_server import ChatServer, tool_reply
from csv_files import write_rows
from nestrl.console.text import describe_tune
from nestrl.engine.lora import Adapter
from nestrl.engine.model import load_model
from nestrl.jobs.probe import read_config
from nestrl.rollouts.play import roll_out
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.scoring.intervals import score_interval
from nestrl.store.files import read_lines
from nestrl.store.models import model_folder
from nestrl.tasks.catalog import find_task
from nestrl.tasks.families import family_of, rows_family
from nestrl.tasks.family import FamilyEnvironment
from nestrl.tuning.assignment import rows_of
from nestrl.tuning.comparison import verdict
from nestrl.tuning.data.cutting import TokenLimit
from nestrl.tuning.data.examples import prompt_of
from nestrl.tuning.preparation import prepare
from nestrl.tuning.request import Request
from nestrl.types.errors import JobError
from nestrl.types.records import Problem

WORDS = {"=1+1": ["red", "blue"], "12": ["cat", "dog"], "1": ["Tom", "Sue"]}
FILLER = "the of is and what who".split()


def labelled(count):
    rng = random.Random(0)
    rows = {
        " ".join([*rng.sample(FILLER, 4), rng.choice(WORDS[label])]): label
        for label in list(WORDS) * count
    }
    return list(rows.items())[:count]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, served_home, quick):
    folder, rows = tmp_path_factory.mktemp("rows"), labelled(120)
    # One sealed row is mislabelled, so there is an error to report, and one is in both files.
    held = [*rows[89:], ("=cat() dog cat", "=1+1")]
    file, test = write_rows(folder / "a.csv", rows[:90]), write_rows(folder / "b.csv", held)
    settings = nestrl.load_settings(quick, {"tune.labels.epochs": 4, "tune.labels.lr": 5e-3})
    return nestrl.tune(file, test=test, student="nano-large", settings=settings, home=served_home)


def test_labels_are_learnt_and_set_beside_simpler_choices(tuned):
    assert (tuned.outcome, tuned.rows, tuned.scorer) == ("trained", 90, "label")
    assert tuned.splits == {"train": 86, "dev": 1, "hidden": 2, "sealed": 32}
    assert tuned.post > 0.8 > 0.6 > tuned.pre
    assert tuned.post_ci[0] < tuned.post < tuned.post_ci[1] <= 1
    assert tuned.tfidf == 31 / 32
    assert tuned.majority < 0.5
    assert 0 <= tuned.few_shot < tuned.post
    stored = json.loads((tuned.run_dir / "tune.json").read_text())
    assert stored == {"format": 1, **tuned.model_dump(mode="json")}


def test_errors_are_reported_and_stay_text(tuned):
    predictions = read_lines(tuned.run_dir / "predictions.jsonl")
    assert {row["answer"] for row in predictions} <= set(WORDS)
    assert sum(row["score"] for row in predictions) / 32 == tuned.post
    assert sum(label.errors for label in tuned.errors_by_label) == round(32 * (1 - tuned.post))
    assert "=cat() dog cat" in [row.prompt for row in tuned.worst]
    with (tuned.run_dir / "errors.csv").open(newline="", encoding="utf-8-sig") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert any("=cat()" in cell for cell in cells)
    assert not any(cell.startswith("=") for cell in cells)
    assert tuned.verdict in describe_tune(tuned)


def test_no_held_row_is_in_the_job_the_workspace_or_the_adapter(tuned):
    run = tuned.run_dir
    held = [*read_lines(run / "task/sealed.jsonl"), *read_lines(run / "task/hidden.jsonl")]
    given = [run / "job.json", *run.glob("workspace/*"), *run.glob("adapter/*.json")]
    text = "".join(path.read_text() for path in given)
    assert read_lines(run / "task/train.jsonl")[0]["prompt"] in text
    assert [row for row in held if row["prompt"] in text] == []


def test_the_saved_adapter_and_format_repeat_the_sealed_predictions(tuned, quick):
    saved = json.loads((tuned.run_dir / "adapter/prompt_format.json").read_text())
    prompt_format = PromptFormat.from_json(saved, "nano-large")
    assert json.loads(json.dumps(prompt_format.to_json())) == saved
    assert (prompt_format.rows.inputs, set(prompt_format.rows.labels)) == (("text",), set(WORDS))
    model = load_model("nano-large", "cpu")
    adapter = Adapter.load(tuned.run_dir / "adapter", model.shapes, model.device)
    rows = read_lines(tuned.run_dir / "predictions.jsonl")
    env = FamilyEnvironment(family_of(find_task(tuned.run_dir / "task/task.json", quick.tasks)))
    problems = [Problem(prompt=row["prompt"], answer=row["expected"]) for row in rows]
    again = roll_out(model.sampler(adapter, 0), env, prompt_format, problems, 0)
    assert [r.transcript.answer for r in again] == [row["answer"] for row in rows]
    assert [r.confidence for r in again] == pytest.approx([r["confidence"] for r in rows], abs=1e-3)


def test_the_verdict_says_when_the_simple_model_wins(tuned):
    def said(tfidf):
        scores = {"post": 0.9, "post_ci": (0.8, 0.95), "tfidf": tfidf, "few_shot": 0.1}
        return verdict(tuned.model_copy(update=scores))

    assert said(0.92).startswith("The simpler choice wins: TF-IDF")
    assert "within its interval" in said(0.85)
    assert said(0.7).startswith("The tuned student wins")
    zeros = dict.fromkeys(("post", "pre", "tfidf", "few_shot", "majority"), 0.0)
    assert verdict(tuned.model_copy(update=zeros)).startswith("Nothing scores above 0")


def test_an_api_agent_needs_consent_and_gets_a_real_hidden_split(served_home, quick):
    file = write_rows("a.csv", labelled(50))
    edit = {"path": "config.toml", "content": 'student="small"\nsteps=1\n[supervised]\nsteps=2\n'}
    with ChatServer([tool_reply(("write_file", edit), ("submit_job", {}))]) as server:
        asked = {"model": "m", "base_url": server.url, "settings": quick, "home": served_home}
        with pytest.raises(nestrl.UserError, match=r"sent to m at 127\.0\.0\.1.*--yes"):
            nestrl.tune(file, **asked)
        assert server.requests == []
        result = nestrl.tune(file, agree=True, **asked)
    assert (result.outcome, result.splits["hidden"]) == ("trained", 6)
    curve = json.loads((result.run_dir / "result.json").read_text())["curve"]
    assert ["loss" in point for point in curve] == [True, True, False]
    assert "`supervised.optim.lr`" in (result.run_dir / "workspace/INSTRUCTIONS.md").read_text()


@pytest.mark.slow
def test_a_dry_run_reads_the_file_without_torch_or_a_home():
    write_rows("a.csv", labelled(50))
    code = (
        "import sys; from nestrl.cli.app import app;"
        "app(['tune', 'a.csv', '--dry-run', '--json', '--student', 'nano-small'],"
        "standalone_mode=False);"
        "assert 'torch' not in sys.modules"
    )
    shown = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert (shown["rows"], set(shown["labels"]), shown["post"]) == (50, set(WORDS), None)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("answer", "scorer"),
    [
        (lambda n: f"${n},000.5", "numeric"),
        (lambda n: f'{{"n": {n}}}', "json"),
        ("a{}".format, "exact"),
        ("\u2212{}224,50 €".format, "numeric"),
        ("00{}".format, "exact"),
    ],
)
def test_the_scorer_is_chosen_from_the_answers(answer, scorer):
    rows = [(f"question {n}", answer(n)) for n in range(1, 40)]
    file = write_rows("a.csv", rows, ("question", "answer"))
    result = nestrl.tune(file, student="nano-small", dry_run=True)
    assert (result.scorer, result.labels, result.notes) == (scorer, None, ())


def test_a_dry_run_says_how_many_rows_the_recipe_would_learn_from():
    file, small = write_rows("a.csv", labelled(400)), {"student": "nano-small", "dry_run": True}
    limits = {"tune.fit_tokens": 0, "tune.labels.max_tokens": 1}
    result = nestrl.tune(file, settings=nestrl.load_settings(overrides=limits), **small)
    assert result.notes[-1].startswith("the recipe learns from 120 of 317 rows")
    assert not any("learns from" in note for note in nestrl.tune(file, **small).notes)


def short_student(positions):
    folder = Path(shutil.copytree(model_folder("nano-small"), "short"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": positions}))
    return str(folder.resolve())


def test_rows_are_cut_to_the_students_tokens_as_predict_cuts_them():
    student = short_student(160)
    texts = {f"{n} {'界' * 200} {label}?": label for n, label in enumerate(["cat", "dog"] * 15)}
    settings = nestrl.load_settings(overrides={"students.small": student})
    data = prepare(Request(write_rows("a.csv", texts.items())), settings)
    prompt_format = PromptFormat.of(rows_family(rows_of(data, Path(), settings)), 1, student)
    saved = PromptFormat.from_json(prompt_format.to_json(), student).rows
    limits = saved.max_characters, TokenLimit.of(saved.max_tokens, student)
    assert data.examples.counts["cut"] == 30
    for text, row in zip(texts, data.examples.rows, strict=True):
        assert row.prompt == prompt_of({"text": text}, ["text"], *limits)
        assert row.prompt.startswith(text[:4]) and row.prompt.endswith(f"{row.answer}?")
        assert 120 < len(prompt_format.opening(row.prompt)) + prompt_format.max_turn_tokens <= 160


@pytest.mark.parametrize("dry_run", [True, False])
def test_a_student_that_cannot_hold_an_answer_is_refused_before_any_job(dry_run):
    rows = [(f"q{n}", f"{n} {'界' * 60}") for n in range(30)]
    file = write_rows("a.csv", rows, ("question", "answer"))
    with pytest.raises(nestrl.UserError, match=r"holds 160 tokens.*--student"):
        nestrl.tune(file, student=short_student(160), dry_run=dry_run)
    assert not Path("runs").exists()


def test_long_answers_count_against_the_sealed_limit_and_get_a_warning():
    rows = [(f"q{n}", f"{n} {'the ' * 125}") for n in range(100)]
    settings = nestrl.load_settings(overrides={"tune.max_sealed_characters": 2000})
    file = write_rows("a.csv", rows, ("question", "answer"))
    result = nestrl.tune(file, student="nano-small", dry_run=True, settings=settings)
    assert result.splits["sealed"] == 4
    assert "gives 0 for any other wording" in result.notes[0]


@pytest.mark.parametrize(
    ("count", "options", "message"),
    [
        (3, {}, "too few different rows"),
        (50, {"scorer": "fuzzy"}, "use label, exact, numeric, json, tags, calls or FILE.py:FUNC"),
        (50, {"scorer": "json"}, "json scorer cannot read"),
        (50, {"teacher": "m"}, "give --tools too"),
        (50, {"tools": "gone.py"}, "--tools gone.py: no such file"),
    ],
)
def test_bad_requests_name_the_cure(count, options, message):
    with pytest.raises(nestrl.UserError, match=message):
        nestrl.tune(write_rows("a.csv", labelled(count)), dry_run=True, **options)


def test_built_in_tasks_allow_a_supervised_stage_only_when_asked(quick):
    task, text = (
        find_task("calc_chain", quick.tasks),
        'student="small"\nsteps=0\n[supervised]\nsteps=3',
    )
    assert "supervised" not in task.model_dump_json()
    with pytest.raises(JobError, match="supervised: unknown key"):
        read_config(text.replace("steps=0", "steps=1"), task.constraints)
    assert read_config(text, task.constraints.model_copy(update={"max_supervised_steps": 3}))
    with pytest.raises(JobError, match=r"config\.toml:4: supervised\.steps: 3 is over"):
        read_config(text, task.constraints.model_copy(update={"max_supervised_steps": 2}))


def test_wilsons_interval():
    assert score_interval([1] * 81 + [0] * 182) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert score_interval([1] * 20) == pytest.approx((0.8389, 1), abs=1e-4)
