"""The archive's bookkeeping, with jobs that run in this process, and the schedules in examples/."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import yaml

import notebook_harness as nh
from notebook_harness.runs.nightly.archive import Archive
from notebook_harness.runs.nightly.night import Night
from notebook_harness.runs.nightly.settings import Settings
from notebook_harness.runs.replay import remembered, with_replays
from notebook_harness.runs.reports.execution import Job, Outcome
from notebook_harness.runs.reports.planning import Plan
from notebook_harness.runs.request import Request
from tests.runs.processes import snapshot

#: Wrong only for an input that holds one value, which seed 1 draws in one case.
RARE = """
import numpy as np, notebook_harness as nh
from notebook_harness.judging.validation import Validation
one = nh.Spec(np.sin, [("batch",)], seed=1, case="batch=33,float32,normal")
unlucky = Validation(one).points[0].arrays["input 0"][0]
del one
def rare(x):
    return np.where({fault}, x + 1, x)
spec = nh.Spec(rare, [("batch",)], reference=lambda x: x, checks=["reference"], dims={{"batch": {sizes}}})
"""


def in_process(jobs):
    for job in jobs:
        yield job, Outcome(Request(**job.parameters).validate().summary, {".html": b"a report"})


def start(home, seed, target="rare.py:rare"):
    job = Job("rare", {"target": target, "folder": str(home), "seed": seed}, seed=seed, stem="rare")
    return Night.start(Archive(home / "out"), Plan([job], {}, []), seed)


def finish(night):
    night.work(in_process, lambda _: None)
    (history, _), changes = night.conclude()
    return history[-1].layers["rare.py:rare"].checks["reference"], [change.kind for change in changes]


def write_layer(home, fault, sizes=(4, 33)):
    (home / "rare.py").write_text(RARE.format(fault=fault, sizes=sizes))


def test_a_rare_failure_is_replayed_until_fixed_and_after(tmp_path):
    write_layer(tmp_path, fault="x == unlucky")
    archive = Archive(tmp_path / "out")
    assert finish(start(tmp_path, 0))[0].status == "passed"
    assert finish(start(tmp_path, 1))[1] == ["newly failing"]

    check, changes = finish(start(tmp_path, 2, target=f"{tmp_path}/rare.py:rare"))
    assert (check.status, changes) == ("failed", [])
    assert "--seed 1" in check.message
    assert "from earlier nights still fail" in check.message
    stored = archive.replays("rare.py:rare")
    assert ("reference", "batch=33,float32,normal", 1) in stored

    write_layer(tmp_path, fault=False)
    assert finish(start(tmp_path, 3))[1] == ["fixed"]
    assert len(archive.started()) == 4
    (tmp_path / "out" / "runs" / "mine").mkdir()
    archive.prune(keep=1)
    assert [path.name[:4] for path in sorted((tmp_path / "out" / "runs").iterdir())] == ["0004", "mine"]
    assert (len(archive.history().runs), archive.replays("rare.py:rare")) == (4, stored)

    write_layer(tmp_path, fault="x == unlucky")
    assert finish(start(tmp_path, 4))[1] == ["newly failing"]
    write_layer(tmp_path, fault="x == unlucky", sizes=(4,))  # the stored case no longer fits the spec
    assert finish(start(tmp_path, 5))[0].status == "passed"


def test_replays_run_together_but_an_edge_case_may_still_be_refused():
    def picky(x):
        return x + (len(x) == 7) + 0 * x.max()  # max refuses an empty batch

    spec = nh.Spec(picky, [("batch",)], reference=lambda x: x, checks=["reference"])
    stored = [["reference", f"batch={size},float32,normal", 5] for size in (0, 6, 7)]
    result = with_replays(nh.validate(spec), stored)["reference"]
    failing = [case for case, _, status, _ in result.tables[-1].rows if status in ("failed", "crashed")]
    assert (result.status, failing) == ("failed", ["batch=7,float32,normal"])


def test_a_fault_that_stays_unfixed_stops_adding_cases():
    spec = nh.Spec(lambda x: x + 1, [("batch", "n")], reference=lambda x: x, checks=["reference"], extra_cases=32)
    stored, counts = [], []
    for seed in range(4):
        stored = remembered(stored, with_replays(nh.validate(spec, seed=seed), stored).summary)
        counts.append(len(stored))
    assert 32 < counts[0] <= counts[-2] == counts[-1]


def test_a_disk_that_fills_at_any_write_harms_no_run(tmp_path, monkeypatch):
    write_layer(tmp_path, fault="x == unlucky")
    finish(start(tmp_path, 0))
    earlier = snapshot(tmp_path / "out" / "runs") | snapshot(tmp_path / "out" / "history")
    write = Path.write_bytes
    # The trends would take most of this test's time.
    monkeypatch.setattr("notebook_harness.runs.nightly.summary.trends", lambda *_: [])
    for room in itertools.count(1):
        home, writes = shutil.copytree(tmp_path / "out", tmp_path / str(room) / "out").parent, itertools.count()
        write_layer(home, fault="x == unlucky")

        def cramped(path, content, room=room, writes=writes):
            if next(writes) < room:
                return write(path, content)
            write(path, content[: len(content) // 2])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        try:
            with monkeypatch.context() as patch:
                patch.setattr(Path, "write_bytes", cramped)
                finish(start(home, 1))
            break
        except OSError:
            assert all((home / path.relative_to(tmp_path)).read_bytes() == data for path, data in earlier.items())
        assert finish(Night.latest(Archive(home / "out")))[1] == ["newly failing"]
        assert len(Archive(home / "out").finished()) == 2
        assert Archive(home / "out").replays("rare.py:rare")
        assert "Nightly run 2" in (home / "out" / "index.html").read_text()
        assert not list(home.rglob("*.tmp"))
    assert room > 10


@pytest.mark.parametrize(("content", "message"), [("{", "is damaged"), ('{"version": 99}', "upgrade")])
def test_history_that_cannot_be_read_is_named(tmp_path, content, message):
    (tmp_path / "history").mkdir()
    (tmp_path / "history" / "0001_2026-01-01.json").write_text(content)
    with pytest.raises(nh.UsageError, match=f"0001_2026-01-01.json.* {message}"):
        Archive(tmp_path).history("0001_2026-01-01")


def test_settings_come_from_the_nearest_table_and_yield_to_options(tmp_path, monkeypatch):
    table = '[tool.notebook-harness]\ntargets = ["a.py"]\nout = "nights"\nextra-cases = 5\njobs = 3\n'
    (tmp_path / "pyproject.toml").write_text(table, encoding="utf-8-sig", newline="\r\n")
    (inner := tmp_path / "inner").mkdir()
    monkeypatch.chdir(inner)
    found = Settings.read(jobs=1, extra_cases=0, keep=None)
    assert (found.out, found.folder, found.jobs, found.extra_cases) == (tmp_path / "nights", tmp_path, 1, 0)
    assert Settings.read(targets=["b.py"]).folder == inner


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("job = 2", "Did you mean 'jobs'"),
        ('targets = "a.py"', "a list of strings"),
        ('out = ""', "a path"),
        ("keep = 0", "1 or more"),
        ("=", "TOML"),
    ],
)
def test_a_wrong_setting_is_named(tmp_path, monkeypatch, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.notebook-harness]\n{line}\n")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(nh.UsageError, match=message):
        Settings.read()


def test_the_cron_line_and_then_the_workflow_run_as_written(root, tmp_path):
    (project := tmp_path / "my-project").mkdir()
    (project / ".venv").symlink_to(sys.prefix)
    (project / "pyproject.toml").write_text('[tool.notebook-harness]\ntargets = ["rare.py"]\n')
    write_layer(project, fault=True)
    ours = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "NOTEBOOK_HARNESS"))}
    line = (root / "examples" / "nightly.crontab").read_text().splitlines()[-1]
    assert "%" not in line  # cron reads it as a new line
    bare = {**ours, "HOME": str(tmp_path), "PATH": "/usr/bin:/bin", "XDG_CACHE_HOME": str(cache_home())}
    mail = subprocess.run(["/bin/sh", "-c", line.split(maxsplit=5)[5]], env=bare, capture_output=True, text=True)
    assert "newly failing: rare (reference)" in mail.stdout, mail.stdout + mail.stderr

    steps = yaml.safe_load((root / "examples" / "nightly.yml").read_text())["jobs"]["layers"]["steps"]
    (cached,) = {step["with"]["path"] for step in steps if "actions/cache" in step.get("uses", "")}
    runner = shutil.copytree(project, tmp_path / "runner", symlinks=True, ignore=shutil.ignore_patterns("nightly"))
    for folder in cached.split():
        shutil.copytree(project / folder, runner / folder)
    write_layer(runner, fault=False)
    variables = {**bare, "PATH": f"{sys.prefix}/bin:/usr/bin:/bin", "GITHUB_STEP_SUMMARY": str(tmp_path / "step.md")}
    for script in [step["run"] for step in steps if "run" in step][1:]:  # the first installs
        subprocess.run(["/bin/sh", "-ec", script], cwd=runner, env=variables, check=True, capture_output=True)
    assert "| fixed | rare | reference | was failed |" in (tmp_path / "step.md").read_text()
    (report,) = runner.glob("nightly/runs/0002*/layers/rare.json")
    usual = Request("rare.py", str(runner)).validate()["reference"]
    assert len(nh.Report.load(report)["reference"].comparisons) > len(usual.comparisons)

    out, words = runner / "nightly", [sys.executable, "-m", "papermill", root / "templates" / "summary.ipynb"]
    subprocess.run([*words, "again.ipynb"], cwd=out, check=True, capture_output=True)
    stored, again = (nbformat.read(out / name, 4).cells[-1].outputs for name in ("summary.ipynb", "again.ipynb"))
    assert [output.data for output in stored] == [output.data for output in again]
    assert any("image/png" in output.data for output in stored)


def cache_home():
    return os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
