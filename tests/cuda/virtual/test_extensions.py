"""Torch extensions. A source that includes torch takes a minute to compile, so there are only two."""

import re
import shutil

import pytest

pytest.importorskip("torch")


def test_the_example_wherever_its_source_moves(command, root, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "real builds"))
    done = command("check", "examples/torch_extension.py", "--checks", "reference,gpu")
    assert done.returncode == 1 and "swish is ok" in done.stdout and "faulty is NOT OK" in done.stdout, done
    assert "the output is never written" in done.stdout and "limit" not in done.stdout
    text = "\n\n" + (root / "examples/torch_extension.py").read_text()
    (tmp_path / "moved.py").write_text(text + "swish(torch.empty(4, device='cuda'), False)")
    done = command("run", "moved.py", cwd=tmp_path)
    line = text[: text.index("if (i < n) y[i]")].count("\n") + 1
    assert done.returncode == 1 and "read of unwritten x in swish_kernel<float>" in done.stderr, done.stderr
    assert f"moved.py:{line}" in done.stderr and "still compiling" not in done.stderr
    assert not (tmp_path / "real builds").exists()


def test_a_compile_error_is_at_its_line_in_the_python_file(script):
    status, printed = script(
        '''from torch.utils.cpp_extension import load_inline
load_inline("broken", "", """
__global__ void k() {
  nonsense;
}""", no_implicit_headers=True)'''
    )
    assert status == 1 and re.search(r'script.py:4: error: identifier "nonsense"', printed), printed


SPECS = """
import torch, notebook_harness as nh
import mine

specs = [
    nh.Spec(
        nh.from_torch(lambda x, how=how: torch.ops.mine.scale(x, how)), [nh.Input((8,), grad=False)],
        reference=lambda x: 2 * x, batched=False, checks=["reference", "gpu"], name=how.replace(" ", "_"),
    )
    for how in ("crash", "right", "default stream", "overrun", "dangling", "library")
]
"""


def test_a_packages_operators(script, command, sources, tmp_path):
    shutil.copytree(sources / "package", tmp_path, dirs_exist_ok=True)
    status, printed = script(SPECS, "check")
    reports = dict(re.findall(r"^(\w+) is ((?:.+\n?)+)", printed, re.MULTILINE))
    assert status == 1 and len(reports) == 6, printed
    assert "CRASHED" in reports["crash"]
    assert reports["right"].startswith("ok") and "another stream" not in reports["right"]
    assert reports["default_stream"].startswith("ok") and "another stream" in reports["default_stream"]
    assert "out-of-bounds" in reports["overrun"] and "ops.cu:8" in reports["overrun"]
    assert "write of y after it was freed" in reports["dangling"]
    assert "INCOMPLETE" in reports["library"] and "getCurrentCUDABlasHandle" in reports["library"]
    assert "FAILED" not in reports["library"] and "CRASHED" not in reports["library"]
    edit = "open('csrc/ops.cu', 'a').write(' ')\nprint(nh.validate(specs[1]))"
    original = (tmp_path / "csrc/ops.cu").read_bytes()
    assert "ops.cu has been edited since its extension was loaded" in script(SPECS + edit)[1]
    (tmp_path / "csrc/ops.cu").write_bytes(original)
    done = command("run", "setup.py", "build_ext", "--inplace", cwd=tmp_path)
    assert done.returncode == 0 and "built mine._C" in done.stdout and not list(tmp_path.rglob("*.so")), done


@pytest.mark.parametrize("is_cuda", [True, False])
def test_pip_keeps_no_wheel_that_lacks_its_extension(command, sources, tmp_path, monkeypatch, is_cuda):
    package = shutil.copytree(sources / "package", tmp_path / "mine-0.0.0")
    if not is_cuda:
        (package / "setup.py").write_text("import setuptools; setuptools.setup(name='mine', packages=['mine'])")
    shutil.make_archive(tmp_path / "dist" / package.name, "gztar", tmp_path, package.name)
    monkeypatch.setenv("PIP_CACHE_DIR", str(tmp_path / "cache"))
    options = "--no-index --disable-pip-version-check -f dist --no-build-isolation --no-deps --target site".split()
    done = command("run", "-m", "pip", "install", *options, "mine", cwd=tmp_path)
    assert ("installed copy would lack it" in done.stdout + done.stderr) == is_cuda == bool(done.returncode), done
    assert (tmp_path / "site" / "mine").exists() != is_cuda and not list(tmp_path.rglob("*.whl"))
