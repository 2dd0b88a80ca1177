"""Tiny models of seven of today's architectures, with random weights, must raise no false alarm.

    python benchmarks/tiny_models.py [--seeds 0 1 2 3 4] [MODEL ...]

Each goes through `validate_model`, and through `compare` for eager against fused attention and for float32 against
bfloat16. It exits 1 if any report is not ok.
"""

import argparse
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.models import architectures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=list(architectures.CONFIGURATIONS))
    parser.add_argument("--seeds", type=int, nargs="+", default=list(range(5)))
    parser.add_argument("--questions", nargs="+", default=list(architectures.QUESTIONS))
    options, alarms = parser.parse_args(), 0
    for seed in options.seeds:
        for name in options.models:
            for question in options.questions:
                start = time.process_time()
                report = architectures.QUESTIONS[question](name, seed)
                print(
                    f"seed {seed}, {question}, {time.process_time() - start:.0f} s: {report.summary.verdict}",
                    flush=True,
                )
                for failure in report.failures:
                    print(failure)
                alarms += not report.ok
    return int(alarms > 0)


if __name__ == "__main__":
    sys.exit(main())
