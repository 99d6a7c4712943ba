"""Cross-validate `nestrl tune`'s recipe on one labelled file, beside TF-IDF.

Each fold's job goes through the probe, the trainer and the evaluator, in this process.

    python benchmarks/tune_cv.py FILE [--folds 3] [--only FOLD]... [--set KEY=VALUE]...
"""

import argparse
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import nestrl
from nestrl.agent_env.scaffolds import starter
from nestrl.jobs.machine import ThisMachine
from nestrl.jobs.probe import probe
from nestrl.rollouts.prompt_format import PromptFormat
from nestrl.scoring.evaluator import mean_score, predict
from nestrl.store.profiles import parse_assignments
from nestrl.tasks.families import family_of
from nestrl.tuning.assignment import problems_of, rows_of, write_task
from nestrl.tuning.classifiers import tfidf
from nestrl.tuning.dataset import Dataset, deal, read_dataset, shuffled
from nestrl.tuning.request import Request
from nestrl.types.job import Job
from nestrl.types.records import Sampling

FREE_ROWS = 16


def measure(data: Dataset, settings: nestrl.Settings, folder: Path) -> dict[str, float]:
    rows, student = rows_of(data, folder, settings), settings.students.small
    task, *_ = write_task("cv", data, rows, problems_of(data, rows, "train"), settings)
    files, held = starter(task), problems_of(data, rows, "sealed")
    passed = probe(files, task, settings.sandbox, settings.seed)
    training = {"stages": passed.stages, "files": files, "problems": passed.problems}
    job = Job(task=task, model=student, splits={}, seed=settings.seed, precision="auto", **training)
    machine, started = ThisMachine(settings), time.process_time()
    trained = machine.train(job, folder / "adapter", lambda point: None)
    seconds = time.process_time() - started
    prompt_format = PromptFormat.of(family_of(task), task.level, student)
    with machine.serving(job, trained.adapter) as new_sampler:
        made = predict(new_sampler, student, task, held)
        how = Sampling(0, prompt_format.max_turn_tokens, prompt_format.syntax.stop)
        free = new_sampler().sample(
            [prompt_format.opening(p.prompt) for p in held[:FREE_ROWS]], how
        )
    simple = tfidf(data.splits["train"], [problem.prompt for problem in held])
    return {
        "accuracy": mean_score(made),
        "confidence": fmean(prediction.confidence or 0 for prediction in made),
        "same when unrestricted": fmean(
            prompt_format.choices.get(tuple(completion.tokens)) == prediction.answer
            for completion, prediction in zip(free, made, strict=False)
        ),
        "tfidf": fmean(answer == p.answer for answer, p in zip(simple, held, strict=True)),
        "CPU seconds to train": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path)
    parser.add_argument("--folds", type=int, default=3)
    parser.add_argument("--only", type=int, action="append")
    parser.add_argument("--set", action="append", default=[])
    args = parser.parse_args()
    settings = nestrl.load_settings("cpu", parse_assignments(args.set))
    data = read_dataset(Request(args.file, scorer="label"), settings)
    shares = dict.fromkeys(map(str, range(args.folds)), 1.0)
    folds = list(deal(shuffled(data.examples.rows, 0), shares, stratify=True).values())
    results = []
    for number in args.only or range(args.folds):
        held = folds[number]
        train = [row for fold in folds if fold is not held for row in fold]
        splits = {"train": train, "dev": held, "hidden": held, "sealed": held}
        with tempfile.TemporaryDirectory() as folder:
            results.append(measure(replace(data, splits=splits), settings, Path(folder)))
        print(f"fold {number}", {name: round(v, 3) for name, v in results[-1].items()}, flush=True)
    print("mean", {name: round(fmean(r[name] for r in results), 3) for name in results[0]})


if __name__ == "__main__":
    main()
