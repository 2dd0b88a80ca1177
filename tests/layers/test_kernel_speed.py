"""The benchmark's parts. Nothing here is timed."""

import pytest

from benchmarks import kernel_speed
from notebook_harness import layers
from tests.cuda.test_gpu import stand_in  # noqa: F401


@pytest.fixture
def importable_forms(monkeypatch, root):
    pytest.importorskip("torch")
    monkeypatch.syspath_prepend(root / "benchmarks")


@pytest.mark.usefixtures("importable_forms")
def test_every_workload_fits_its_layer_and_its_torch_form():
    for op, kind in layers.CATALOGUE.items():
        if issubclass(kind, layers.BuiltIn):
            layer, inputs = kernel_speed.workload(op, 1)
            rivals = kernel_speed.torch_calls(layer, inputs, "cpu")
            for name, _, _ in kernel_speed.passes(layer, inputs):
                assert not rivals or rivals[name]() is not None


@pytest.mark.usefixtures("stand_in", "importable_forms")
@pytest.mark.parametrize(("share", "met"), [(0.9, True), (0.7, False)])
def test_a_layer_is_held_to_its_share_of_torchs_speed(monkeypatch, capsys, share, met):
    on_cpu, (layer, inputs) = kernel_speed.torch_calls, kernel_speed.workload("relu", 1)
    ours = kernel_speed.our_seconds(lambda: layer(*inputs))
    monkeypatch.setattr(kernel_speed, "REPEATS", 1)
    monkeypatch.setattr(kernel_speed, "torch_calls", lambda layer, inputs, _: on_cpu(layer, inputs, "cpu"))
    monkeypatch.setattr(kernel_speed, "torch_seconds", lambda call: share * ours)
    assert kernel_speed.race("relu", 1) == met
    assert capsys.readouterr().out.count(f"{share:.0%}") == 2


def test_a_transpose_is_coalesced_and_free_of_bank_conflicts(capsys):
    kernel_speed.count("transpose", 1)
    assert capsys.readouterr().out.splitlines()[0].split() == ["transpose", "forward", "1", "1.00", "1.00", "0.00"]
