"""Seconds to read and split 10,000 and 100,000 rows in each format, beside pandas.

nestrl finds the layout and the columns, checks the rows and makes stratified splits. The peer is
told the format and the label: pandas reads the file, drops duplicates, and scikit-learn splits it.
Times are CPU seconds, the best of several runs. A ratio near 10 means that the work is linear.
"""

import argparse
import random
import tempfile
import time
from functools import partial
from pathlib import Path

import pandas as pd
from sklearn.model_selection import train_test_split

from nestrl.tuning.data.files import write_table
from nestrl.tuning.dataset import read_dataset
from nestrl.tuning.request import Request
from nestrl.types.settings import Settings

SIZES = (10_000, 100_000)
WORDS = 'my card, refund is late "again" café why was the fee charged twice please help'.split()
READERS = {
    "csv": pd.read_csv,
    "tsv": partial(pd.read_csv, sep="\t"),
    "jsonl": partial(pd.read_json, lines=True),
    "json": pd.read_json,
    "xlsx": pd.read_excel,
    "parquet": pd.read_parquet,
}


def ours(path):
    return len(read_dataset(Request(path), Settings()).examples.rows)


def peer(path):
    frame = READERS[path.suffix[1:]](path).drop_duplicates("text")
    return sum(map(len, train_test_split(frame, test_size=0.2, stratify=frame["label"])))


def seconds(work, path, size, repeats):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        rows = work(path)
        times.append(time.process_time() - start)
        assert rows == size, f"{work.__name__} read {rows} of {size} rows"
    return min(times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=READERS, default=list(READERS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    rng = random.Random(0)
    rows = [
        (n, " ".join([*rng.choices(WORDS, k=14), str(n)]), f"topic_{rng.randrange(20)}")
        for n in range(max(SIZES))
    ]
    print("| format | 10,000 | 100,000 | ratio | pandas, 10,000 | 100,000 | ratio |")
    print("|---" * 7 + "|")
    for suffix in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            paths = {size: Path(folder, f"{size}.{suffix}") for size in SIZES}
            for size, path in paths.items():
                write_table(path, ("id", "text", "label"), rows[:size])
            cells = [suffix]
            for work in (ours, peer):
                small, large = (seconds(work, paths[n], n, options.repeats) for n in SIZES)
                cells += [f"{small:.2f} s", f"{large:.2f} s", f"{large / small:.1f}"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
