import shlex

import pytest
from typer.testing import CliRunner

from notebook_harness.cli import app
from notebook_harness.cuda import gpu

LAYERS = """
import numpy as np, notebook_harness as nh
good = nh.Spec(np.sin, [("batch", "n")])
many = [nh.Spec(lambda x: x + 1e-3, [("batch", "n")], reference=lambda x: x, name="it's [bold]off"), good]
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(gpu, "why_unavailable", lambda: "there is none")
    (tmp_path / "layers.py").write_text(LAYERS, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "broken.py").write_text("import numpy\nnumpy.nothing\n")
    (tmp_path / "bare.py").write_text("x = 1\n")
    return lambda *arguments: CliRunner().invoke(app, arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check sofmax", "Did you mean 'softmax'"),
        ("check layer.py", "Did you mean 'layers.py'"),
        ("check layers.py:god", "Did you mean 'good'"),
        ("report gelu --checks refrence", "Did you mean 'reference'"),
        ("report broken.py", "broken.py:2"),
        ("list bare.py", "has no spec"),
        ("check gelu --case nonsense", "not a case id"),
        ("report gelu --device cuda", "needs a GPU, but there is none"),
        ("report gelu --out bare.py", "bare.py"),
        ("report gelu --template bare.py", "the template bare.py can't be read"),
        ("nightly gelu", "give --out DIR"),
        ("nightly --resume --out out", "no run to resume"),
    ],
)
def test_a_wrong_call_exits_2_with_the_cause(cli, arguments, message):
    done = cli(*arguments.split())
    assert done.exit_code == 2
    assert message in done.stderr


@pytest.mark.parametrize("target", ["layers.py:good", "layers.py:sin"])
def test_a_spec_goes_by_its_name_or_its_variable(cli, target):
    done = cli("check", target)
    assert done.exit_code == 0
    assert done.stdout.startswith("sin is ok")


def test_a_module_is_a_target(cli, tmp_path):
    (tmp_path / "zoo").mkdir()
    (tmp_path / "zoo" / "specs.py").write_text(LAYERS)
    assert cli("check", "zoo.specs:good").exit_code == 0


def test_the_rerun_line_reproduces_the_failure(cli):
    first = cli("check", "layers.py", "--seed", "4")
    assert first.exit_code == 1
    assert "it's [bold]off is NOT OK" in first.stdout
    lines = first.stdout.splitlines()
    rerun = next(line for line in lines if "rerun:" in line)
    again = cli(*shlex.split(rerun)[2:])
    assert again.exit_code == 1
    assert "reference  FAILED" in again.stdout
    assert rerun in again.stdout


FALLING = """
import ctypes, os, numpy as np, notebook_harness as nh
def backward(grad, x):
    ctypes.string_at(0)
falls = nh.Spec(nh.Function(np.sin, backward), [("batch",)], checks=["reference", "differential"], name="falls")
ends = nh.Spec(lambda x: os._exit(0), [("batch",)], checks=["batch"], name="ends")
good = nh.Spec(np.cos, [("batch",)], checks=["batch"])
"""


def test_check_outlives_a_layer_that_kills_its_process(cli, tmp_path):
    (tmp_path / "falling.py").write_text(FALLING)
    (tmp_path / "ending.py").write_text("import os\nos._exit(0)")
    done = cli("check", "ending.py", "falling.py")
    assert done.exit_code == 1
    assert "importing ending.py failed: the process ended itself with exit status 0" in done.stdout
    assert "falls is NOT OK: 1 passed, 1 crashed" in done.stdout
    assert "in backward at falling.py:4" in done.stdout
    assert "rerun: notebook-harness check falling.py:falls --checks differential --case batch=" in done.stdout
    assert "ends is NOT OK" in done.stdout
    assert "cos is ok" in done.stdout


def test_check_stops_a_target_that_hangs_as_it_is_imported(cli, tmp_path):
    (tmp_path / "hanging.py").write_text("import time\ntime.sleep(1000)")
    done = cli("check", "hanging.py", "--timeout", "1")
    assert done.exit_code == 1
    assert "still running after 1 s" in done.stdout


def test_list_shows_each_built_in_with_its_formula(cli):
    assert "out = data · weightᵀ" in cli("list").stdout


def test_doctor_tries_each_part(cli):
    done = cli("doctor")
    states = dict(line.split()[:2] for line in done.stdout.splitlines())
    assert done.exit_code == 0
    assert (states["emulator"], states["notebooks"], states["gpu"]) == ("ok", "ok", "absent")
