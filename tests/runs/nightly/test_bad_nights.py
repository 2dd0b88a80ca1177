"""A bad night is red, and a good one quiet."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from notebook_harness.cuda import gpu
from notebook_harness.runs.nightly.archive import Archive
from tests.runs.projects import PREAMBLE, write, write_specs

NIGHT = "nightly --out out --extra-cases 0"


def suites():
    """Whether each layer is green in the JUnit file at the top of the folder."""
    found = ElementTree.parse("out/junit.xml").iter("testsuite")
    return {suite.get("name"): suite.get("failures") == suite.get("errors") == "0" for suite in found}


def test_a_target_that_cannot_run_costs_only_itself(quickly):
    write("layers.py", PREAMBLE + "a = doubling('a')\nb = nh.Spec(np.sin, [(3,)], checks=['refrence'], name='b')")
    write("bare.py", "x = 1")
    assert quickly(f"{NIGHT} bare.py moved.py layers.py:c layers.py").exit_code == 1
    assert suites() == {"bare.py": False, "moved.py": False, "layers.py:c": False, "a": True, "b": False}
    assert "bare.py has no spec" in Path("out/summary.md").read_text()


@pytest.mark.skipif(not gpu.why_unavailable(), reason="needs a machine with no GPU")
def test_a_night_without_its_gpu_is_red(run):
    write_specs("layers.py", a=2)
    assert run(f"{NIGHT} layers.py --device cuda").exit_code == 1
    assert suites() == {"a": False}


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[" * 100_000,
        lambda text: "null",
        lambda text: text.replace('"version":1', '"version":99'),
        lambda text: text.replace('"error":0.0', '"error":"small"'),
        lambda text: text.replace('"message":""', '"message":null'),
        lambda text: text.replace('"run":"0001', '"run":"x'),
    ],
)
def test_a_damaged_digest_is_passed_over_and_named(released, damage):
    (path,) = released.glob("nightly/history/*")
    path.write_text(damage(path.read_text()))
    runs, unreadable = Archive(released / "nightly").history()
    assert (runs, path.name in unreadable[path.stem]) == ([], True)


def test_damaged_records_cost_only_themselves_and_are_kept(quickly):
    write_specs("layers.py", a=2, b=2)
    quickly(f"{NIGHT} layers.py")
    (digest,), replay = Path("out/history").iterdir(), Archive(Path("out"))._replay_file("layers.py:b")
    digest.write_bytes(b"\xff")
    write(replay, stored := json.dumps({"version": 1, "cases": [["reference", None, 1]]}))
    assert "is damaged" in quickly(f"{NIGHT} --resume").stderr  # and never the verdict of an earlier run

    assert quickly(f"{NIGHT} layers.py").exit_code == 1
    assert suites() == {"a": True, "b": False}
    assert all(path.name[-12:] in Path("out/summary.md").read_text() for path in (digest, replay))
    assert (digest.read_bytes(), replay.read_text()) == (b"\xff", stored)

    replay.unlink()
    done = quickly(f"{NIGHT} layers.py")
    assert done.exit_code == 0
    assert "Changed since run 2:\n  fixed: b (replay): its stored cases are no longer damaged\n2 of 2" in done.stdout


def test_a_crash_is_one_change_and_so_is_its_fix(run):
    spec = "spec = nh.Spec(layer, [(3,)], checks=['pairs', 'differential', 'purity'], name='a')"
    write("layers.py", f"{PREAMBLE}import os\ndef layer(x): os._exit(7)\n{spec}")
    crashed = run(f"{NIGHT} layers.py").stdout.partition("first run:\n")[2].splitlines()
    assert crashed[:-1] == ["  newly failing: a (run): crashed: the process ended itself with exit status 7"]
    write("layers.py", f"{PREAMBLE}def layer(x): return -x\n{spec}")
    fixed = run(f"{NIGHT} layers.py").stdout.partition("since run 1:\n")[2].splitlines()
    assert fixed[:-1] == ["  fixed: a (run): it runs to its end again"]


def test_history_follows_a_target_outside_the_working_folder(quickly, project):
    """The first release knew it by a path from the working folder."""
    write_specs(outside := project.parent / "layers.py", a=3)
    quickly(f"{NIGHT} ../layers.py")
    write_specs(outside, a=2)
    assert "fixed: a (reference)" in quickly([*NIGHT.split(), str(outside)]).stdout
