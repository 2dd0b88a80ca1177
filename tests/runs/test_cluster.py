"""A real Dask cluster on this machine, whose workers start in folders of their own."""

import contextlib
import json
import socket

import nbformat
import numpy as np
import psutil
import pytest
from distributed import Client, LocalCluster

import notebook_harness as nh
from notebook_harness.runs.cluster import scheduling, upload
from notebook_harness.runs.reports.execution import Job
from tests.runs.processes import PATIENCE, is_alive, started, wait_for

LAYERS = """
import os, pathlib, time, numpy as np, notebook_harness as nh
from helpers.gate import wait_at_gate

scale, kernel = np.load("scale.npy"), nh.Kernel("copy.cu", "copy")

def copy(x):
    x = np.ascontiguousarray(x)
    y = nh.empty(x.shape, x.dtype)
    if len(x):
        kernel(y, x, grid=len(x), block=1)
    return y

def held(x):
    wait_at_gate()
    return x * float(scale)

specs = [nh.Spec(layer, [("batch",)], checks=["batch"]) for layer in (held, copy)]
"""
GATE = """
import os, pathlib, time
def wait_at_gate(gate=pathlib.Path({gate!r})):
    if gate.exists():
        (gate / f"{{os.getpid()}},{{os.environ['CUDA_VISIBLE_DEVICES']}}").touch()
    while gate.exists():
        time.sleep(0.1)
"""
OWN_TEMPLATE = """
from notebook_harness.runs.attachments import attach
from notebook_harness.runs.request import Request, show
import notebook_harness as nh, os

report = Request.of(globals()).validate()
attach(".where", os.getcwd())
nh.NotebookOutput().file("a note", "note.txt")
show(report)
"""


@pytest.fixture
def scheduler():
    quiet = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with LocalCluster(n_workers=0, host="127.0.0.1", protocol="tcp", **quiet) as local:
        yield local.scheduler_address


@pytest.fixture
def workers(scheduler, tmp_path):
    options = "--no-nanny --nthreads 2 --host 127.0.0.1 --no-dashboard --dashboard-address 127.0.0.1:0"
    with contextlib.ExitStack() as stack:
        found = {}
        for gpu in "46":
            (home := tmp_path / f"worker{gpu}").mkdir()
            words = ("dask", "worker", scheduler, *options.split(), "--resources", "GPU=1", "--local-directory", home)
            found[gpu] = stack.enter_context(started(*words, cwd=home, log=home / "log", CUDA_VISIBLE_DEVICES=gpu))
        with Client(scheduler, set_as_default=False) as client:
            client.wait_for_workers(2, PATIENCE)
        yield found


@pytest.fixture
def project(tmp_path):
    (home := tmp_path / "project").mkdir()
    (home / "helpers").mkdir()
    (home / "layers.py").write_text(LAYERS)
    (home / "helpers" / "gate.py").write_text(GATE.format(gate=str(tmp_path / "gate")))
    (home / "copy.cu").write_text("__global__ void copy(float* y, const float* x) { y[blockIdx.x] = x[blockIdx.x]; }")
    np.save(home / "scale.npy", 2.0)
    cells = [nbformat.v4.new_code_cell("target = 'gelu'", metadata={"tags": ["parameters"]})]
    nbformat.write(nbformat.v4.new_notebook(cells=[*cells, nbformat.v4.new_code_cell(OWN_TEMPLATE)]), home / "t.ipynb")
    return home


def test_a_run_outlives_a_worker_and_leaves_nothing_when_killed(scheduler, workers, project, tmp_path):
    (gate := tmp_path / "gate").mkdir()

    def held_kernel():
        (mark,) = wait_for(lambda: list(gate.iterdir()))
        pid, gpu = mark.name.split(",")
        return psutil.Process(int(pid)), gpu

    words, log = ("notebook_harness", "nightly", "--out", "out", "--scheduler", scheduler), tmp_path / "log"
    with started(*words, "layers.py", "--template", "t.ipynb", cwd=project, log=log) as run:
        kernel, _ = held_kernel()
        run.kill()
        wait_for(lambda: not is_alive(kernel))
    next(gate.iterdir()).unlink()

    with started(*words, "--resume", cwd=project, log=log) as run:
        kernel, gpu = held_kernel()
        assert kernel.parent().parent().pid == workers[gpu].pid  # the job saw its own worker's GPU
        workers[gpu].kill()
        wait_for(lambda: not is_alive(kernel))
        gate.rename(tmp_path / "open")
        assert run.wait(PATIENCE) == 0, log.read_text()

    (reports,) = project.glob("out/runs/*/layers")
    assert nh.Report.load(reports / "held.json").ok
    assert "emulator" in nh.Report.load(reports / "copy.json").summary.device
    assert (reports / "held.where").read_text().startswith(str(tmp_path / f"worker{'6' if gpu == '4' else '4'}"))
    assert (reports / "held_files" / "note.txt").read_text() == "a note"
    assert 'href="held_files/note.txt"' in (reports / "held.html").read_text()
    parameters = json.loads((reports / "held.ipynb").read_text())["metadata"]["papermill"]["parameters"]
    assert (reports / parameters["folder"]).resolve() == project


def test_a_cluster_without_workers_is_given_up_on(scheduler, monkeypatch):
    monkeypatch.setattr(scheduling, "PATIENCE", 0)
    with pytest.raises(ConnectionError, match="no worker"):
        list(scheduling.run_on_cluster([Job("gelu", {"target": "gelu"})], scheduler))


def test_a_scheduler_that_is_not_there_is_named(monkeypatch):
    monkeypatch.setattr(scheduling, "CONNECTING", 0.2)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(nh.UsageError, match="no Dask scheduler answers"):
            list(scheduling.run_on_cluster([], f"tcp://127.0.0.1:{unused.getsockname()[1]}"))


def test_jobs_on_one_worker_get_different_gpus(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5")
    with scheduling._own_gpu(2) as first, scheduling._own_gpu(2) as second, scheduling._own_gpu(0) as none:
        assert (first, second, none) == ({"CUDA_VISIBLE_DEVICES": "2"}, {"CUDA_VISIBLE_DEVICES": "5"}, {})


def test_only_source_and_what_is_read_or_asked_for_is_sent(project, tmp_path):
    for name in (".env", "secrets.json", "table.csv", "env/pyvenv.cfg", "env/lib.py"):
        (project / name).parent.mkdir(exist_ok=True)
        (project / name).touch()
    job = Job("held", {"target": f"{project}/layers.py:held", "folder": str(project)})
    packed = upload.pack([job], [str(project / "scale.npy"), str(project / ".env")], ["*.csv"])
    moved = upload.unpack(packed, job, there := tmp_path / "there")
    assert moved.target == f"{there}/layers.py:held"
    assert {p.name for p in there.rglob("*.*")} == {"layers.py", "gate.py", "copy.cu", "scale.npy", "table.csv"}
    with pytest.raises(nh.UsageError, match="matches no file"):
        upload.pack([job], [], ["*.npz"])
    with pytest.raises(nh.UsageError, match="run from a folder that holds it"):
        upload.pack([Job("held", {"target": "../layers.py:held", "folder": str(project / "helpers")})], [], [])
