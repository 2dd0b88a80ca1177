"""Faults that nobody wrote by hand, at ten times the sensitivity that the right layer's pass states for one element.

    python benchmarks/mutants.py [--count 1000] [--seed 0]

A fault counts if it changes any value in any case. It exits 1 if fewer than 99% of those are caught.
"""

import argparse
import itertools
import sys
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.faults import mutants

TARGET = 0.99


def why_it_survived(mutant: mutants.Mutant) -> str:
    stated = mutant.size / 10
    if mutant.largest < stated:
        return f"it touches only small elements, and moves none by more than {mutant.largest:.0e} of its array's rms"
    return f"UNEXPLAINED: it moves an element by {mutant.largest / stated:.1f} times the stated figure"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, tally = parser.parse_args(), Counter()
    for mutant in filter(None, map(mutants.draw, itertools.count(options.seed))):
        status = mutant.status()
        if mutant.largest:
            tally[str(status)] += 1
            if status != "failed":
                print(f"{status}: {mutant}: {why_it_survived(mutant)}", flush=True)
        if tally.total() == options.count:
            break
    print(f"{tally['failed']} of {tally.total()} caught: {dict(tally)}")
    return int(tally["failed"] < TARGET * tally.total())


if __name__ == "__main__":
    sys.exit(main())
