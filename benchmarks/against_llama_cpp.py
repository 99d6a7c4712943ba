"""Batched sampling by the engine beside llama.cpp, on SmolLM2-135M with weights of 16 bits.

Each sequence has a prompt of its own, so nothing is shared or drafted. llama.cpp's side is its own
`llama-batched-bench`, which must be on PATH, at the better of its two kinds of attention. That
program computes logits and draws no token from them, whereas the engine's time includes the draws.
Build it for your processor: conda-forge's build 9222 uses no AVX2, and is several times slower.
"""

import argparse
import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM
from workloads import MODEL, processor

from nestrl.engine.cores import using_idle_cores
from nestrl.engine.model import load_model
from nestrl.engine.processor import resolve_precision
from nestrl.serving.gguf_file import finish, model_writer
from nestrl.store.models import model_folder
from nestrl.types.records import Sampling

PROGRAM, PROMPT, WRITTEN = "llama-batched-bench", 64, 64


def write_gguf(path):
    """The model's shapes and weights, with no tokenizer."""
    writer = model_writer(AutoModelForCausalLM.from_pretrained(model_folder(MODEL)), path)
    writer.add_tokenizer_model("none")
    finish(writer)


def llama_seconds(path, batch, threads, flash):
    options = {"-m": path, "-c": batch * 256, "-npp": PROMPT, "-ntg": WRITTEN, "-npl": batch}
    options |= {"-t": threads, "-tb": threads, "-ngl": 0, "-fa": flash, "--output-format": "jsonl"}
    command = [PROGRAM, *(str(part) for option in options.items() for part in option)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return json.loads(next(line for line in done.stdout.splitlines() if line.startswith("{")))["t"]


def engine_seconds(model, batch, threads):
    rng = random.Random(0)
    prompts = [rng.choices(range(100, 40_000), k=PROMPT) for _ in range(batch)]
    with using_idle_cores(lambda: threads):
        started = time.perf_counter()
        # The first token comes with the prompt, so one more makes as many rounds as llama.cpp's.
        model.sampler(None, 0).sample(prompts, Sampling(1.0, 1 + WRITTEN, frozenset()))
        return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 48])
    parser.add_argument("--threads", type=int, default=1, help="for both sides")
    args = parser.parse_args()
    if not shutil.which(PROGRAM):
        return print(f"{PROGRAM} is not on PATH, so sampling is not compared with llama.cpp")
    torch.set_num_threads(1)
    model = load_model(MODEL, "cpu", resolve_precision("auto", "cpu"))
    engine_seconds(model, 1, args.threads)
    print(f"{processor()}; {args.threads} threads; {PROMPT} tokens read and {WRITTEN} written")
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(path := Path(folder, "model.gguf"))
        for batch in args.batches:
            ours = engine_seconds(model, batch, args.threads)
            theirs = min(llama_seconds(path, batch, args.threads, flash) for flash in ("on", "off"))
            times = f"engine {ours:.2f} s, llama.cpp {theirs:.2f} s"
            print(f"{batch:>3} sequences: {times}; {theirs / ours:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
