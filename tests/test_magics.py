import shutil
import sys

import nbformat
import numpy as np
import pytest
from IPython.core.interactiveshell import InteractiveShell
from traitlets.config import Config

import notebook_harness as nh
from notebook_harness.core.summary import MIME_TYPE
from notebook_harness.runs.process.kernel import run_notebook
from notebook_harness.runs.process.limits import Limits, Supervisor

FILL = "template <class T> __global__ void fill(T* y) { y[threadIdx.x] = VALUE; }"


@pytest.fixture
def shell(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell replaces it
    shell = InteractiveShell.instance(config=Config({"HistoryManager": {"enabled": False}}))
    shell.run_cell("import numpy as np, notebook_harness as nh\n%load_ext notebook_harness")
    yield shell
    InteractiveShell.clear_instance()


def test_a_cell_takes_options_and_instances_and_its_kernels_follow_edits(shell):
    y = np.zeros(2, np.float32)
    shell.run_cell(f"%%cuda -D VALUE=3 f32=fill<float>\n{FILL}").raise_error()
    (held := shell.user_ns["f32"])(y, block=2)
    assert y.tolist() == [3, 3]
    shell.run_cell(f"%%cuda -DVALUE=4 f32=fill<float>\n{FILL}").raise_error()
    held(y, block=2)
    assert y.tolist() == [4, 4]
    assert "<source>:2" in str(shell.run_cell(f"%%cuda f32=fill<float>\n{FILL}").error_in_exec)
    with pytest.raises(nh.CompileError):  # and never the code from before the edit
        held(y, block=2)


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%%cuda\nint x;", "has no kernel"),
        (f"%%cuda -DVALUE=1\n{FILL}", '%%cuda fill="fill<float>"'),
        (f"%%cuda fast\n{FILL}", "takes options"),
        ("%validate", "needs a spec"),
        ("%validate sofmax", "Did you mean 'softmax'"),
    ],
)
def test_a_mistake_is_named_without_a_traceback(shell, capsys, cell, message):
    assert not shell.run_cell(cell).success
    printed = capsys.readouterr().out
    assert message in printed
    assert "Traceback" not in printed


def test_validate_takes_arguments_lists_and_files_as_they_now_are(shell, tmp_path):
    line = '%validate np.sin, [("batch", "n")], dims={"n": [3]}, checks=["batch"]  # a comment'
    assert shell.run_cell(line).result.ok
    specs = 'specs = [nh.Spec(f, [("batch",)], checks=["batch"]) for f in (np.sin, np.cumsum)]\n%validate specs'
    assert [report.ok for report in shell.run_cell(specs).result] == [True, False]
    source = "import notebook_harness as nh\ns = nh.Spec(lambda x: x + {}, [(3,)], reference=abs, checks=['reference'])"
    for shift, ok in (("9", False), ("abs(x) - x", True)):
        (tmp_path / "mine.py").write_text(source.format(f"({shift})"))
        assert shell.run_cell("%validate mine.py").result.ok == ok


def test_a_spec_that_holds_an_earlier_function_is_pointed_out(shell, capsys):
    shell.run_cell("def f(x): return x\nspec = nh.Spec(f, [('batch',)], checks=['batch'])\n%validate spec")
    assert not capsys.readouterr().err
    shell.run_cell("def f(x): return -x")
    shell.run_cell("%validate spec")
    assert "holds an earlier f" in capsys.readouterr().err


def test_the_tutorial_finds_and_fixes_three_faults(root, tmp_path, tmp_path_factory):
    tutorial, supervisor = (
        shutil.copy(root / "examples" / "tutorial.ipynb", tmp_path),
        Supervisor(tmp_path_factory.mktemp("k"), Limits()),
    )
    assert run_notebook(tutorial, tmp_path / "ran.ipynb", {}, supervisor, folder=str(tmp_path)) == ""
    shown = [
        o.get("data", {}) for cell in nbformat.read(tmp_path / "ran.ipynb", 4).cells for o in cell.get("outputs", ())
    ]
    reports = [data[MIME_TYPE]["results"] for data in shown if MIME_TYPE in data]
    failing = [[r["check"] for r in results if nh.Status(r["status"]).is_failure] for results in reports]
    assert failing == [["gpu"], ["reference"], ["differential"], []]
    assert "race on shared memory" in reports[0][0]["message"]
    assert {"text/plain": "True"} in shown  # np.allclose misses the second
    assert "layer_norm is ok" in (tmp_path / "layer_norm.html").read_text()
