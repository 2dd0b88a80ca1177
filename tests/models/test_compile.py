import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

import notebook_harness as nh
from notebook_harness.adapters.torch.compile_timing import Race
from tests.models.nets import SLOT, Net, batch


def compiled(model, *backends, inputs=None, **options):
    return nh.validate(model, inputs or [batch()], checks=["compile"], backends=backends, **options)["compile"]


def table(result, word):
    found = next(table for table in result.tables if word in table.title)
    return [dict(zip(found.columns, row, strict=True)) for row in found.rows]


def rewriting(replacement, only_dynamic=False):
    """A backend that gets sigmoid wrong."""

    def wrong_backend(graph, examples):
        if not only_dynamic or any(isinstance(example, torch.SymInt) for example in examples):
            for node in graph.graph.nodes:
                if node.target is torch.sigmoid:
                    node.target = replacement
            graph.recompile()
        return graph.forward

    return wrong_backend


def slightly_off(x):
    return torch.sigmoid(x) * 1.001


def wrong_gradient(x):
    return torch.sigmoid(x) + 0.01 * (x - x.detach())


def test_it_runs_only_on_request_and_only_for_torch():
    assert "compile" not in [result.check for result in nh.validate(nn.Tanh(), [(2, 3)]).results]
    assert nh.validate(abs, [(2, 3)], checks=["compile"])["compile"].status == "skipped"


def test_a_right_backend_passes_with_its_costs_and_recompiles():
    result = compiled(Net(nn.Sequential(nn.Dropout(0.2), nn.Sigmoid())).train(), "aot_eager")
    assert result.status == "passed", result
    assert [row["phase"] for row in table(result, "Cost")] == ["inference", "training"]
    sizes = {row["first input"]: row["graphs compiled"] for row in table(result, "Recompiles")}
    assert sizes == {"3×4": "1", "4×4": "1", "1×4": "1", "5×4": "0"}


@pytest.mark.parametrize(
    ("backend", "words"),
    [
        (rewriting(slightly_off), "the output is"),
        (rewriting(wrong_gradient), "the gradient of"),
        (rewriting(slightly_off, only_dynamic=True), "for inputs of shape (4, 4)"),
    ],
)
def test_a_wrong_backend_is_traced_to_the_smallest_sub_module(backend, words):
    result = nh.validate_model(Net(nn.Sigmoid()), batch(), checks="compile", backends=backend)["compile"]
    assert (result.status, result.part) == ("failed", SLOT), result
    assert words in result.headline


def test_a_backend_that_raises_is_a_crash():
    def broken(graph, examples):
        raise ValueError("no lowering")

    result = compiled(nn.Tanh(), broken)
    assert result.status == "crashed" and "no lowering" in result.message


def test_graph_breaks_come_with_their_reasons():
    def branching(x):
        y = x.sin()
        return y.cos() if y.sum() > 0 else y.exp()

    result = compiled(nh.from_torch(branching), "eager", batched=False, dtypes=["float32", "bfloat16"])
    assert result.status == "passed", result
    (found,) = table(result, "breaks")
    assert found["reason"] and "y.sum() > 0" in found["place"]


def test_code_that_was_never_compiled_is_no_pass():
    sine = torch.compiler.disable(lambda x: x.sin())
    result = compiled(nh.from_torch(lambda x: sine(x)), "eager", batched=False)
    assert result.status == "incomplete" and "no graph" in result.message


def test_an_unknown_backend_or_mode_names_the_nearest():
    assert "Did you mean 'inductor'" in compiled(nn.Tanh(), "inducter").message
    with pytest.raises(nh.UsageError, match="Did you mean 'max-autotune'"):
        nh.validate_model(Net(), batch(), checks="compile", modes="max-autotun")


def test_calls_to_repay():
    assert Race(10.5, (1.0,) * 3, (0.5,) * 3).calls_to_repay == 20
    assert Race(10.5, (1.0,) * 3, (0.5, 0.9, 2.0)).calls_to_repay is None


def test_a_missing_compiler_is_named_with_the_fix(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "g++"),)}):
        result = compiled(nn.Tanh(), "inductor", batched=False)
    assert result.status == "incomplete" and "Install g++" in result.message


@pytest.mark.skipif(not shutil.which("g++"), reason="inductor needs a C++ compiler")
def test_inductor():
    result = compiled(nn.Tanh(), "inductor", batched=False)
    assert result.status == "passed", result


def test_the_vision_study_writes_its_notebook(root, tmp_path):
    pytest.importorskip("transformers")
    options = "--models convnext-atto --phases training --batches 1 --backends eager --size 32 --rounds 2 --out"
    command = [sys.executable, root / "examples/vision_study.py", *options.split(), tmp_path / "study.ipynb"]
    subprocess.run(command, check=True, timeout=600)
    page = (tmp_path / "study.html").read_text()
    assert "convnext-atto" in page and "image/png" in page


def test_a_backend_that_is_wrong_only_on_large_values():
    result = compiled(nh.from_torch(lambda x: torch.sigmoid(x)), rewriting(overflowing), inputs=[("batch", 16)])
    assert result.status == "failed" and result.headline.endswith("scale100"), result


def overflowing(x):
    return x.exp() / (1 + x.exp())
