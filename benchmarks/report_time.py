"""A layer's whole report against an empty papermill run that imports NumPy, pandas and matplotlib.

Both are timed as commands, from a cold interpreter, with warm caches. The target is a ratio of 4 or less.

    python benchmarks/report_time.py [LAYER ...]
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nbformat

import notebook_harness as nh

TARGET = 4
REPEATS = 3


def seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


def main(layers: list[str], folder: Path) -> int:
    cell = nbformat.v4.new_code_cell("import numpy, pandas, matplotlib.pyplot")
    nbformat.write(nbformat.v4.new_notebook(cells=[cell]), folder / "empty.ipynb")
    empty = ("papermill", folder / "empty.ipynb", folder / "out.ipynb", "--kernel", "python3", "--language", "python")
    worst = 0.0
    print(f"{'layer':16}{'report':>8}{'empty':>8}{'ratio':>7}")
    for layer in layers:
        report = ("notebook_harness", "report", layer, "--out", folder)
        # Taking turns lets a busy spell hit both sides. The first round only warms the caches.
        rounds = [(seconds(*report), seconds(*empty)) for _ in range(1 + REPEATS)][1:]
        ours, theirs = (statistics.median(times) for times in zip(*rounds, strict=True))
        worst = max(worst, ours / theirs)
        print(f"{layer:16}{ours:7.2f}s{theirs:7.2f}s{ours / theirs:7.2f}", flush=True)
    print(f"worst ratio {worst:.2f}, target {TARGET}")
    return int(worst > TARGET)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(sys.argv[1:] or list(nh.layers.CATALOGUE), Path(scratch)))
