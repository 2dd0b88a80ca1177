"""Who catches the planted faults of tests/faults, and who fails their clean twins or other right code.

    python benchmarks/scoreboard.py [--seeds 0 1 ... 9] [--no-peers]

The peers run on the first seed. A peer is credited with a fault only if it accepts the fault's twin.
It exits 1 if notebook-harness misses a fault or raises a false alarm on any seed.
"""

import argparse
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

import notebook_harness as nh

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from benchmarks.peers import PEERS
from tests.faults import all_planted, all_right

US = "notebook-harness"


def our_tally(seed: int) -> Counter:
    """A fault counts as caught only if the check that fits it fails. Right code must be ok under every check."""
    tally = Counter()
    for fault in all_planted():
        result = nh.validate(fault.build(True), checks=[fault.check], seed=seed)[fault.check]
        twin = nh.validate(fault.build(False), seed=seed)
        tally.update(faults=1, caught=result.status == "failed", twins=1, twin_alarms=not twin.ok)
        if result.status != "failed":
            print(f"MISSED {fault.name}, seed {seed}: {result}", flush=True)
        if not twin.ok:
            print(f"FALSE ALARM on the twin of {fault.name}, seed {seed}: {twin.failures[:1]}", flush=True)
    for name, build in all_right().items():
        report = nh.validate(build(), seed=seed)
        tally.update(right=1, right_alarms=not report.ok)
        if not report.ok:
            print(f"FALSE ALARM on {name}, seed {seed}: {report.failures[:1]}", flush=True)
    return tally


@np.errstate(all="ignore")
def peer_tallies(seed: int) -> dict[str, Counter]:
    tallies = {name: Counter() for name in (*PEERS, "all five together")}
    for fault in all_planted():
        sides = [[peer(replace(fault.build(faulty), seed=seed)) for peer in PEERS.values()] for faulty in (True, False)]
        caught = [bad is False and good is True for bad, good in zip(*sides, strict=True)]
        for tally, hit, good in zip(tallies.values(), [*caught, any(caught)], _with_all(sides[1]), strict=True):
            tally.update(faults=good is not None, caught=hit, twins=good is not None, twin_alarms=good is False)
    for build in all_right().values():
        verdicts = [peer(replace(build(), seed=seed)) for peer in PEERS.values()]
        for tally, good in zip(tallies.values(), _with_all(verdicts), strict=True):
            tally.update(right=good is not None, right_alarms=good is False)
    return tallies


def _with_all(verdicts: list[bool | None]) -> list[bool | None]:
    return [*verdicts, False not in verdicts]


def row(tool: str, tally: Counter) -> str:
    pairs = (("caught", "faults"), ("twin_alarms", "twins"), ("right_alarms", "right"))
    return " | ".join(["", tool, *(f"{tally[part]:d} of {tally[whole]:d}" for part, whole in pairs), ""]).strip()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="*", default=list(range(10)))
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    print(f"{len(all_planted())} faults. Each count is out of the layers that the tool applies to.\n")
    print("| tool | faults caught | twins failed | other right code failed |\n|---|---|---|---|")
    for tool, tally in ({} if options.no_peers else peer_tallies(next(iter(options.seeds), 0))).items():
        print(row(tool, tally), flush=True)
    mistakes = 0
    for seed in options.seeds:
        print(row(f"{US}, seed {seed}", tally := our_tally(seed)), flush=True)
        mistakes += tally["faults"] - tally["caught"] + tally["twin_alarms"] + tally["right_alarms"]
    return int(mistakes > 0)


if __name__ == "__main__":
    sys.exit(main())
