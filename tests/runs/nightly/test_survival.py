"""Real runs, with layers that misbehave and commands that get killed."""

import json
import os
import signal
import tempfile
from pathlib import Path
from xml.etree import ElementTree

import nbformat
import psutil
import pytest

import notebook_harness as nh
from tests.runs.processes import PATIENCE, is_alive, snapshot, started, wait_for

NAME = "<script>alert(1)</script> a/../b {x}"
UNRULY = f"""
import ctypes, os, psutil, time, numpy as np, notebook_harness as nh
from IPython.display import display

def segfaults(x):
    if x.shape == (33,):
        print("about to fall")
        ctypes.string_at(0)
    return x

def floods(x):
    while True:
        print("x" * 1000)

def displays(x):
    while True:
        display({{"text/plain": "x" * 2**20}}, raw=True)

def eats(x):
    return [np.ones(2**23) for _ in range(64)]

def kills_its_worker(x):
    psutil.Process().parent().parent().kill()
    time.sleep(1000)

def exits(x):
    exit(0)

layers = [segfaults, floods, displays, eats, kills_its_worker, exits]
specs = [nh.Spec(layer, [("batch",)], reference=lambda x: x) for layer in layers]
ends = nh.Spec(lambda x: os._exit(0), [("batch",)], name="ends")
good = nh.Spec(np.sin, [("batch",)], name={NAME!r})
"""


@pytest.fixture(scope="module")
def night(command, tmp_path_factory):
    home = tmp_path_factory.mktemp("unruly")
    (home / "unruly.py").write_text(UNRULY)
    (home / "falls.py").write_text("import ctypes\nctypes.string_at(0)\n")
    (home / "raises.py").write_text("import no_such_package\n")
    options = ["--out", "out {0}", "--checks", "reference,batch", "--memory", 1, "--jobs", 1]
    done = command("nightly", "unruly.py", "falls.py", "raises.py", *options, cwd=home)
    assert done.returncode == 1, done.stdout + done.stderr
    assert len(done.stdout + done.stderr) < 20_000
    return next((home / "out {0}" / "runs").iterdir())


@pytest.mark.parametrize(
    ("stem", "cause"),
    [
        ("segfaults", "a segmentation fault (SIGSEGV), in segfaults at unruly.py:8"),
        ("floods", "printed more than 16 MiB"),
        ("displays", "displayed more than a notebook can hold"),
        ("eats", "more than 1 GiB of memory"),
        ("kills_its_worker", "its worker process failed"),
        ("exits", "SystemExit: 0"),
        ("ends", "exit status 0"),
        ("falls.py", "a segmentation fault (SIGSEGV), in <module> at falls.py:2"),
        ("raises.py", "no_such_package"),
    ],
)
def test_an_unruly_layer_is_crashed_with_the_cause(night, stem, cause):
    report = nh.Report.load(night / "layers" / f"{stem}.ipynb")
    assert {result.status for result in report.results} == {"crashed"}
    assert cause in report.results[0].message
    assert (night / "layers" / f"{stem}.html").stat().st_size < 2**20


def test_a_crash_keeps_its_partial_notebook_and_its_case(night):
    notebook = nbformat.read(night / "layers" / "segfaults.ipynb", 4)
    nbformat.validate(notebook)
    assert any("Request.of" in cell.source for cell in notebook.cells)
    assert "about to fall\nCalls, the most recent first" in (night / "layers" / "segfaults.html").read_text()
    (stored,) = night.parents[1].glob("replay/*segfaults*")
    assert [case[:2] for case in json.loads(stored.read_text())["cases"]] == [["reference", "batch=33,float32,normal"]]


def test_the_good_layer_is_unharmed_and_its_name_stays_text(night, browser):
    out = night.parents[1]
    assert {path.name for path in out.parent.iterdir()} <= {"unruly.py", "falls.py", "raises.py", out.name}
    suite = ElementTree.parse(out / "junit.xml").findall("testsuite")[7]
    assert (suite.get("name"), suite.get("tests"), suite.get("errors")) == (NAME, "2", "0")
    page = browser.new_page()
    for index in (out / "index.html", night / "index.html"):
        page.goto(index.as_uri())
        assert "1 of 10 layers are ok" in page.inner_text("body")
        assert page.locator("script").count() == 0
        page.get_by_role("link", name=NAME).click()
        assert f"{NAME} is ok" in page.inner_text("body")
        assert page.locator("script").count() == 0


HELD = """
import pathlib, re, subprocess, sys, numpy as np, notebook_harness as nh

def held(x):
    if pathlib.Path("hold").exists():
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(1000)"], start_new_session=True)
        pathlib.Path("holding").touch()
        re.match("(a+)+$", "a" * 99 + "b")  # hangs without ever letting another thread run
    return np.sin(x)

specs = [nh.Spec(layer, [("batch",)], checks=["batch"]) for layer in (np.cos, held)]
"""


def test_a_stopped_run_leaves_no_process_and_resumes(command, tmp_path):
    (tmp_path / "held.py").write_text(HELD)
    out, log, hold = tmp_path / "out", tmp_path / "log", tmp_path / "hold"
    assert command("nightly", "held.py:cos", "--out", out, cwd=tmp_path).returncode == 0
    earlier, done = snapshot(out), None
    hold.touch()
    for number, words in ((signal.SIGINT, "held.py"), (signal.SIGTERM, "--resume"), (signal.SIGKILL, "--resume")):
        arguments = ("notebook_harness", "nightly", words, "--out", out, "--jobs", 1)
        with (
            tempfile.TemporaryDirectory() as scratch,
            started(*arguments, cwd=tmp_path, log=log, TMPDIR=scratch) as run,
        ):
            wait_for((tmp_path / "holding").exists)
            (tmp_path / "holding").unlink()
            family = psutil.Process(run.pid).children(recursive=True)
            (os.killpg if number == signal.SIGINT else os.kill)(run.pid, number)  # a terminal signals the whole group
            assert run.wait(PATIENCE) in (128 + number, -signal.SIGKILL)
            wait_for(lambda family=family: not any(map(is_alive, family)))
            assert list(Path(scratch).glob("nh*")) == []
        assert "Traceback" not in log.read_text()
        assert number == signal.SIGKILL or "--resume" in log.read_text()
        assert earlier.items() <= snapshot(out).items()
        done = done or snapshot(next(out.glob("runs/0002*/layers")))
        assert {path.stem for path in done} == {"cos"}

    hold.unlink()
    resumed = command("nightly", "--resume", "--out", out)  # from another folder
    assert resumed.returncode == 0, resumed.stdout + resumed.stderr
    assert "1 of 2 layers to do" in resumed.stdout
    assert "2 of 2 layers are ok" in (out / "summary.md").read_text()
    assert done.items() <= snapshot(out).items()


def test_two_runs_into_one_folder_take_turns(tmp_path):
    slow = "import os, time, notebook_harness as nh\ndef {0}(x):\n    while os.path.exists('hold'): time.sleep(0.1)\n"
    slow += "    return x\nspec = nh.Spec({0}, [('batch',)], checks=['batch'])"
    for name in "ab":
        (tmp_path / f"{name}.py").write_text(slow.format(name))
    (tmp_path / "hold").touch()
    words = ("notebook_harness", "nightly", "--out", "out")
    with started(*words, "a.py", cwd=tmp_path, log=tmp_path / "a.log") as first:
        wait_for(lambda: list(tmp_path.glob("out/runs/*/plan.json")))
        with started(*words, "b.py", cwd=tmp_path, log=tmp_path / "b.log") as second:
            wait_for(lambda: "waiting for another run" in (tmp_path / "b.log").read_text())
            (tmp_path / "hold").unlink()
            assert (first.wait(PATIENCE), second.wait(PATIENCE)) == (0, 0)
    runs = sorted(tmp_path.glob("out/runs/*"))
    assert [{path.stem for path in run.glob("layers/*")} for run in runs] == [{"a"}, {"b"}]
    assert len({json.loads((run / "plan.json").read_text())["seed"] for run in runs}) == 2
