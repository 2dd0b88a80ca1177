"""`failure.rerun()` never runs a function's old version in silence."""

import runpy

import pytest

import notebook_harness as nh

SOURCE = "def double(x): return {} * x"


def failure_of(layer):
    return nh.validate(layer, [(3,)], reference=lambda x: 2 * x, checks=["reference"]).failure()


def test_after_a_cell_is_edited():
    exec(SOURCE.format(3), cells := {"__name__": "__main__"})
    failure = failure_of(cells["double"])
    exec(SOURCE.format(3), cells)
    with pytest.raises(AssertionError):
        failure.rerun()
    exec(SOURCE.format(2), cells)
    with pytest.raises(nh.UsageError, match="holds an earlier double"):
        failure.rerun()


def test_after_a_file_is_edited(tmp_path):
    (path := tmp_path / "mine.py").write_text(SOURCE.format(3))
    failure = failure_of(runpy.run_path(str(path))["double"])
    path.write_text(f"# only a comment is new\n{SOURCE.format(3)}")
    with pytest.raises(AssertionError):
        failure.rerun()
    path.write_text(SOURCE.format(2))
    with pytest.raises(nh.UsageError, match="holds an earlier double"):
        failure.rerun()
