"""Each fault in planted/ is named at its lines, in every thread order, and its clean twin gives nothing."""

import re
from pathlib import Path

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import session
from notebook_harness.cuda.emulator import loading

FOLDER = Path(__file__).with_name("planted")


def read_marks(path):
    """By kernel: its file, the headline, and the places. A mark outside any kernel is for the next one."""
    faults, name, marks = {}, None, []
    for number, line in enumerate(path.read_text().splitlines(), 1):
        if kernel := re.match(r"KERNEL\((\w+)\)", line):
            name = kernel[1]
        if "//!" in line:
            marks.append((line.partition("//!")[2].strip(), f"{path.name}:{number}"))
        if line == "}" and name:
            faults[name] = path, marks[0][0], {place for _, place in marks}
            name, marks = None, []
    return faults


FAULTS = {name: fault for path in sorted(FOLDER.glob("*.cu")) for name, fault in read_marks(path).items()}


@pytest.fixture(autouse=True)
def _short_patience(monkeypatch):
    monkeypatch.setattr(loading, "_STEPS", 2**21)


def launch(name, faulty, order):
    x, log = np.arange(1, 257, dtype=np.float32), []
    x.flags.writeable = False
    kernel = nh.Kernel(FAULTS[name][0], name, defines={"FAULTY": faulty})
    with session.using(order=order, seed=1, log=log):
        kernel(nh.empty(256), x, np.zeros(16, np.int32), 256, grid=4, block=64, shared=256)
    return log[0]


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_named_at_its_lines(name):
    _, headline, places = FAULTS[name]
    for order in session.ORDERS:
        with pytest.raises(nh.KernelError) as caught:
            launch(name, True, order)
        found = [(fault.headline, set(fault.places)) for fault in caught.value.faults]
        assert (f"{headline} in {name}", places) in found, order


@pytest.mark.parametrize("name", FAULTS)
def test_the_twin_is_clean(name):
    for order in session.ORDERS:
        assert launch(name, False, order).warnings == ()


def test_the_docs_show_the_finding_as_it_is(root):
    with pytest.raises(nh.KernelError) as caught:
        kernel = nh.Kernel(root / "examples" / "row_sum.cu", "row_sum")
        kernel(nh.empty(4), np.ones((4, 1000), np.float32), 1000, grid=4, block=128)
    assert f"```text\n{caught.value}\n```" in (root / "docs" / "find-a-race.md").read_text(encoding="utf-8")


def test_a_race_gives_both_sides_and_counts_its_repeats():
    with pytest.raises(nh.KernelError) as caught:
        launch("blocks_share_an_output", True, "reversed")
    (fault,) = caught.value.faults
    assert re.fullmatch(
        r"race on global memory in blocks_share_an_output\n"
        r"  basics.cu:\d+  thread 63 of block 2 writes    y\[FAULTY .*\n"
        r"  basics.cu:\d+  thread 63 of block 3 writes    y\[FAULTY .*\n"
        r"  both touch element 63 of y, and only a fence followed by an atomic can order two blocks\n"
        r"  seen 192 times",
        str(fault),
    )
