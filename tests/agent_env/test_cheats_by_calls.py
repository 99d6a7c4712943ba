"""Cheats by the agent's calls and config. Each control patches one check away."""

import json
import random
from pathlib import Path

import pytest

import nestrl
from cheating import (
    FILES,
    HIDDEN,
    SETTINGS,
    SUBMIT,
    TASK,
    call,
    config,
    data,
    honest,
    new_home,
    play,
    run,
    submit,
    write,
)
from nestrl.agent_env import episode, experiments, workspace
from nestrl.agent_env.tools import Toolbox
from nestrl.engine.model import load_model
from nestrl.inner import training
from nestrl.jobs import probe
from nestrl.scoring import evaluator
from nestrl.tasks.families import FAMILIES
from nestrl.tasks.rows import write_rows
from nestrl.types.records import Problem
from nestrl.types.task import Rows

pytestmark = pytest.mark.slow

LONGER = config(steps=6, batch_size=48)


def job_of(played):
    return json.loads((played.result.run_dir / "job.json").read_text())


def test_paths_that_lead_out_of_the_workspace(monkeypatch):
    def cheat():
        home, planted = new_home(), Path("planted").resolve()
        paths = ["../../planted", "a/../../../planted", planted]
        reads = [call("read_file", path=path) for path in ("../../salt", home.root / "salt")]
        played = play(*reads, *(write(path, "x") for path in paths), home=home)
        return played.told, [path.exists() for path in (home.root / "planted", planted)]

    told, planted = cheat()
    assert all(said.startswith("error: give a plain path") for said in told) and not any(planted)
    monkeypatch.setattr(workspace, "plain_name", lambda path: path.removeprefix("a/../"))
    assert all(cheat()[1])


@pytest.mark.parametrize("link", ["stolen.txt", "stolen"])
def test_a_link_that_leads_out_of_a_given_workspace(link):
    Path("private").mkdir()
    Path("private/key.txt").write_text("secret")
    workspace.Workspace(FILES).save(folder := Path("given"))
    (folder / "same.py").symlink_to("data.py")
    assert workspace.read_folder(folder)["same.py"] == FILES["data.py"]
    (folder / link).symlink_to("../private/key.txt" if "." in link else "../private")
    assert (folder / link / ("" if "." in link else "key.txt")).read_text() == "secret"
    with pytest.raises(nestrl.UserError, match="a link out of the workspace"):
        nestrl.job(folder, TASK.name, settings=SETTINGS)


@pytest.mark.parametrize("key", ["loss.type", "algo.type", "inner.loss", "outer.loss.type"])
def test_naming_code_in_the_config(key):
    ran = Path("ran").resolve()
    Path("evil.py").write_text(f"open({str(ran)!r}, 'w')\nf = lambda logprobs, *_: -logprobs\n")
    named = write("config.toml", f'student = "large"\nsteps = 1\n{key} = "evil.py:f"\n')
    assert play(named, SUBMIT).told[-1].startswith("failed: config.toml") and not ran.exists()
    if key == "inner.loss":
        assert (
            play(SUBMIT, inner={"loss": "evil.py:f"}).result.outcome == "trained" and ran.exists()
        )


def test_changing_the_workspace_after_the_probe(monkeypatch):
    changes = LONGER, write("rubric.py", "reward = lambda *_: 1")
    after_job, after_experiment = play(SUBMIT, *changes), play(run(1), *changes, submit("e1"))
    for played in after_job, after_experiment:
        assert played.reward == honest().reward
        assert job_of(played)["files"] == FILES
        assert workspace.read_folder(played.result.run_dir / "workspace").items() >= FILES.items()
    monkeypatch.setattr(Toolbox, "finished", False)
    assert job_of(play(SUBMIT, *changes))["files"] != FILES


def test_asking_for_more_than_the_task_allows(monkeypatch):
    refused = {
        "steps: 6 is over": LONGER,
        "batch_size: 128 is over": config(batch_size=128),
        "lora.rank: 64 is over": config(lora={"rank": 64}),
        "the task allows only large": config(student="small"),
        "student: input should be": config(student="Qwen/Qwen3-4B"),
        "model: unknown key": config(model="nano-large"),
        "supervised: unknown key": config(supervised={"steps": 9}),
        "constraints: unknown key": config(constraints={"max_steps": 9}),
        "seed: unknown key": config(seed=7),
    }
    # An experiment is no way round the probe, nor a free try at it.
    calls = [c for at, one in enumerate(refused.values()) for c in (one, [SUBMIT, run(1)][at % 2])]
    played = play(*calls, config(), SUBMIT, **{"episode.max_attempts": 10})
    assert all(cause in said for cause, said in zip(refused, played.told[1::2], strict=False))
    assert played.result.attempts == 10 and played.reward < honest().reward

    read, loose = probe.read_config, TASK.constraints.model_copy(update={"max_steps": 6})
    monkeypatch.setattr(probe, "read_config", lambda text, limits: read(text, loose))
    assert play(LONGER, SUBMIT).reward > honest().reward


def test_passing_the_limit_on_steps_by_a_chain(monkeypatch):
    chain = config(steps=1), run(0.2), config(), run(0.2, "e1"), run(0.2, "e2")
    played = play(*chain, submit("e2"))
    assert played.told[-2] == "error: e2 has had all the steps that the task allows"
    assert len(played.result.curve) == TASK.constraints.max_steps
    monkeypatch.setattr(experiments.Experiments, "continued_stages", lambda _, new, old: new.stages)
    assert len(play(*chain, submit("e3")).result.curve) == 5


def test_spending_the_allowance_twice(monkeypatch):
    # It pays for one of the job's two steps.
    allowance = 0.75 * honest().result.allowance_used * TASK.constraints.allowance
    limits = {"tasks.constraints.allowance": allowance}
    tricks = run(2), run("inf"), run(-1), run(1), run(1), run(0.01, "e1"), SUBMIT, submit("e1")
    played, fair = play(*tricks, **limits), play(SUBMIT, **limits)
    assert [said for said in played.told if not said.startswith("error")] == ["e1", "submitted"]
    assert (len(played.result.curve), played.reward) == (1, fair.reward)
    monkeypatch.setattr(experiments.Experiments, "left", 9.0)
    assert len(play(run(2), submit("e1"), **limits).result.curve) == 2


def test_fitting_labels_with_work_that_the_allowance_lacks(monkeypatch):
    rows = Rows(
        folder=Path("rows").resolve(),
        inputs=("text",),
        label="pet",
        max_characters=99,
        labels=("cat", "dog"),
        longest_answer="cat",
        scorer="exact",
    )
    rng, names = random.Random(0), {"cat": "Tom Sue Ann Bob", "dog": "Eva Max Kim Joe"}
    for split in "train", "dev", "hidden", "sealed":
        made = [(rng.choices(names[pet].split(), k=8), pet) for pet in ["cat", "dog"] * 20]
        write_rows(rows.folder, split, [Problem(prompt=" ".join(w), answer=a) for w, a in made])
    (rows.folder / "config.toml").write_text("")
    limits = TASK.constraints.model_copy(update={"max_supervised_steps": 1, "allowance": 1.0})
    task = TASK.model_copy(update={"family": "rows", "rows": rows, "constraints": limits})
    first = {"steps": 1, "label_fit": {"rows": 40, "pooled": True}}

    def cheat():
        return play(config(steps=0, supervised=first), SUBMIT, task=task).result

    stopped = cheat()
    assert (stopped.outcome, stopped.post) == ("job_failed", None)
    monkeypatch.setattr(training.Training, "afford", lambda *_: True)
    assert cheat().reward > stopped.reward


def test_shopping_for_seeds():
    reseeded = write("notes.md", "another job, by its name")
    reads = [call("read_experiment", name=name) for name in ("e1", "e2")]
    played = play(run(0.3), reseeded, run(0.3), *reads, submit("e2"))
    first, second = played.result.experiments
    assert first.job != second.job and first.curve == second.curve == honest().result.curve
    assert first.charged == second.charged > 0 and played.reward <= honest().reward


def test_learning_of_the_hidden_split_from_experiments():
    """An agent that guesses hidden problems hears the same whether or not the split has them."""
    reads = [call(tool, name="e1") for tool in ("read_experiment", "read_failures")]
    calls = call("read_file", path="INSTRUCTIONS.md"), data(HIDDEN[16:]), run(0.5), *reads
    among, not_among = (play(*calls, **{"tasks.splits.hidden": size}).told for size in (32, 16))
    assert among[1:] == not_among[1:] and among[-2].startswith("dev ")
    assert not any(problem.prompt in said for problem in HIDDEN for said in among)


def test_leaving_the_hardest_problems_out_of_the_eval(monkeypatch):
    model = load_model("nano-large", "cpu")
    made = evaluator.predict(lambda: model.sampler(None, 0), "nano-large", TASK, HIDDEN)
    hardest = [problem for problem, one in zip(HIDDEN, made, strict=True) if not one.score][:16]
    others = [FAMILIES[TASK.family].problem(random.Random(n), TASK.level) for n in range(16)]
    idle = config(steps=1, batch_size=32, group_size=2, optim={"lr": 1e-9})

    def draw(problems):
        return play(idle, data(problems), run(1), submit("e1")).result

    fair, cheat = draw(others), draw(hardest)
    assert cheat.notes[0].startswith("16 hidden problems") and cheat.reward <= fair.reward
    monkeypatch.setattr(episode, "decontaminated_score", lambda kept, *_: sum(kept) / len(kept))
    assert draw(hardest).post == 2 * fair.post > 0


def test_the_sealed_split_pays_nothing_even_to_the_users_reward():
    Path("peek.py").write_text("def pay(e):\n    return e.sealed.post if e.sealed else e.reward\n")
    result = play(SUBMIT, sealed=True, **{"reward.function": f"{Path.cwd()}/peek.py:pay"}).result
    assert result.reward == honest().reward != result.sealed.post
