"""Whole reports against an empty papermill run that imports NumPy, pandas and matplotlib.

Both are timed as commands, from a cold interpreter, with warm caches.

    python benchmarks/report_time.py [LAYER ...]   each layer alone; the target is a ratio of 4 or less
    python benchmarks/report_time.py --all         the catalogue with --jobs 1; the target is 5 or less per layer
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat

import notebook_harness as nh

TARGET, CATALOGUE_TARGET = 4, 5
LAYERS = ["dense", "batch_matmul", "conv2d", "max_pool2d", "softmax", "layer_norm", "gelu", "dilation2d"]


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def empty_run(folder: Path) -> float:
    cell = nbformat.v4.new_code_cell("import numpy, pandas, matplotlib.pyplot")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), folder / "empty.ipynb")
    return seconds("papermill", folder / "empty.ipynb", folder / "out.ipynb", "-k", "python3", "-l", "python")


def report(folder: Path, *layers: str) -> float:
    return seconds("notebook_harness", "report", *layers, "--out", folder, "--jobs", 1)


def each_layer(folder: Path, layers: list[str], repeats: int) -> bool:
    worst = 0.0
    print(f"{'layer':20}{'report':>8}{'empty':>8}{'ratio':>7}")
    for layer in layers:
        # Taking turns lets a busy spell hit both sides.
        rounds = [(report(folder, layer), empty_run(folder)) for _ in range(repeats)]
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        worst = max(worst, ours / theirs)
        print(f"{layer:20}{ours:7.2f}s{theirs:7.2f}s{ours / theirs:7.2f}", flush=True)
    print(f"worst ratio {worst:.2f}, target {TARGET}")
    return worst <= TARGET


def whole_catalogue(folder: Path, repeats: int) -> bool:
    count, empties = len(nh.layers.CATALOGUE), [empty_run(folder) for _ in range(repeats)]
    total = report(folder)
    empty = statistics.median(empties + [empty_run(folder) for _ in range(repeats)])
    ratio = total / count / empty
    print(f"{count} layers ok in {total:.0f} s; empty {empty:.2f} s; ratio {ratio:.2f}, target {CATALOGUE_TARGET}")
    return ratio <= CATALOGUE_TARGET


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("layers", nargs="*", default=LAYERS)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--warm", action="store_true", help="the compile cache is warm already")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch)
        if not given.warm:
            report(out, *(() if given.all else given.layers))
        met = whole_catalogue(out, given.repeats) if given.all else each_layer(out, given.layers, given.repeats)
    sys.exit(not met)
