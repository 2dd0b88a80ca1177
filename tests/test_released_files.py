"""What release 0.1.0 stored still opens, whole."""

import json
import sqlite3
from contextlib import closing
from dataclasses import asdict

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.core import storage
from notebook_harness.runs.nightly.archive import Archive
from notebook_harness.runs.nightly.night import Night
from notebook_harness.tuning.cache import Cache

RESULTS_TYPE = "application/vnd.notebook-harness.report.v1+json"


def assert_holds(opened, stored):
    """A later release may add fields, but must lose and change none."""
    if isinstance(stored, dict):
        for name in stored.keys() - {"version"}:
            assert_holds(opened[name], stored[name])
    elif isinstance(stored, list):
        for pair in zip(opened, stored, strict=True):
            assert_holds(*pair)
    else:
        assert opened == stored or (opened != opened and stored != stored)  # NaN


def stored_results(path):
    record = json.loads(path.read_text(encoding="utf-8"))
    if path.suffix == ".json":
        return record
    shown = [output.get("data", {}) for cell in record["cells"] for output in cell.get("outputs", ())]
    return next(data[RESULTS_TYPE] for data in shown if RESULTS_TYPE in data)


@pytest.mark.parametrize(
    "name",
    [
        "results/square.json",
        "results/kernel.json",
        "results/model.json",
        "results/sin.ipynb",
        "reports/overwrites.json",
        "reports/overwrites.ipynb",
    ],
)
def test_results_open_and_can_be_shown(released, name):
    report = nh.Report.load(released / name)
    assert_holds(report.summary.to_json(), stored_results(released / name))
    assert f"{report.name} is" in report.save(released / "again.html").read_text(encoding="utf-8")


def test_a_saved_layer_opens(released):
    folder = released / "layer"
    saved = storage.load((folder / "settings.json").read_text(), (folder / "arrays.safetensors").read_bytes())
    assert saved.settings == {"shift": 0.25}
    assert {name: (array.dtype.name, array.tolist()) for name, array in saved.arrays.items()} == {
        "weight": ("bfloat16", [0.5, -2, 3]),
        "steps": ("int64", [7]),
    }


def test_a_tuning_cache_opens_and_keeps_its_measurements(released):
    path = released / "tuning.sqlite"
    with closing(sqlite3.connect(path)) as database:
        stored = dict(database.execute("SELECT key, record FROM measurements"))
    fill = nh.Kernel.from_source("__global__ void fill(float* y) { y[threadIdx.x] = 1; }", "fill")
    nh.tune(fill, [np.zeros(2, np.float32)], {"N": [2]}, block="N", grid=1, expected={"y": np.ones(2)}, cache=path)
    assert len(stored) == 3
    with Cache(path) as cache:
        for key, record in stored.items():
            assert_holds(asdict(cache.get(key)), json.loads(record))


def test_a_nightly_folder_opens(released):
    def stored(pattern):
        (path,) = released.glob(f"nightly/{pattern}")
        return json.loads(path.read_text())

    archive = Archive(released / "nightly")
    (digest,) = archive.history().runs
    assert_holds(asdict(digest), stored("history/*.json"))
    assert_holds(archive.replays("layers.py:overwrites"), stored("replay/*.json")["cases"])
    stopped = Night.latest(archive)
    assert_holds([asdict(job) for job in stopped.jobs], stored("runs/0002*/plan.json")["jobs"])
    assert [job.name for job in stopped.unfinished_jobs()] == ["slow"]


def test_a_stopped_night_resumes(released, command):
    done = command("nightly", "--resume", "--out", "nightly", cwd=released)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "| gone | overwrites |" in (released / "nightly" / "summary.md").read_text()


def test_a_report_folder_takes_another_run(released, command):
    done = command("report", "layers.py:sin", "--seed", 7, cwd=released)
    assert done.returncode == 0, done.stdout + done.stderr
    assert nh.Report.load(released / "reports" / "sin.json").summary.seed == 7
