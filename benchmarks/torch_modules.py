"""Stock torch modules raise no false alarm, and their gradients are really compared.

python benchmarks/torch_modules.py [--seeds 0 1 ... 9] [--dtypes float32 float16 bfloat16] [MODULE ...]
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import notebook_harness as nh

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.adapters import torch_zoo


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=list(torch_zoo.ZOO))
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(10)))
    parser.add_argument("--dtypes", nargs="+", default=list(torch_zoo.DTYPES))
    options, mistakes = parser.parse_args(), 0
    for seed in options.seeds:
        for dtype in options.dtypes:
            seconds, good = [], 0
            for name in options.modules:
                start = time.process_time()
                report = nh.validate(torch_zoo.spec(name, dtype, seed))
                seconds.append(time.process_time() - start)
                if problem := torch_zoo.problem(report):
                    print(f"{name}, {dtype}, seed {seed}: {problem}", flush=True)
                good += not problem
            mistakes += len(seconds) - good
            times = f"CPU time {statistics.median(seconds):.2f} s at the median, {max(seconds):.2f} s at most"
            print(f"seed {seed}, {dtype}: {good} of {len(seconds)} ok; {times}", flush=True)
    return int(mistakes > 0)


if __name__ == "__main__":
    sys.exit(main())
