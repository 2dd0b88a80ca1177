import json

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.core import sweep, values

each_layer = pytest.mark.parametrize("op", nh.layers.CATALOGUE)


@each_layer
def test_the_layer_is_ok_and_batch_invariant_bit_for_bit(op):
    report = nh.validate(spec := nh.layers.CATALOGUE[op].spec())
    assert report.ok, report
    applies = {"batch": spec.batched, "differential": spec.subject.has_backward()}
    for check in ("reference", "batch", "differential", "serialization", "gpu"):
        assert report[check].status == ("passed" if applies.get(check, True) else "skipped")
    assert "but not bit for bit" not in report["batch"].message


@each_layer
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float64"])
def test_the_kernels_work_in_other_float_types(op, dtype):
    spec = nh.layers.CATALOGUE[op].spec()
    case = sweep.plainest(spec).id.replace("float32", dtype)
    report = nh.validate(spec, dtypes=[dtype], case=case, checks=["reference", "differential"])
    assert report.ok, report


TORCH_FORMS = {
    "gelu": lambda F, x: F.gelu(x),
    "softmax": lambda F, x: F.softmax(x, -1),
    "dense": lambda F, x, weight: F.linear(x, weight),
    "batch_matmul": lambda F, a, b: a @ b.mT,
    "layer_norm": lambda F, x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "conv2d": lambda F, x, weight: F.conv2d(x, weight, padding=1),
    "max_pool2d": lambda F, x: F.max_pool2d(x, 3, 2, 1),
}


@pytest.mark.parametrize("op", TORCH_FORMS)
def test_the_formula_agrees_with_torch(op):
    torch = pytest.importorskip("torch")
    spec = nh.layers.CATALOGUE[op].spec()
    formula = spec.subject.independent_reference().astype(np.float64)
    inputs = [x.astype(np.float64) for x in values.draw_inputs(spec, sweep.plainest(spec)).values()]
    tensors = [torch.tensor(array, requires_grad=True) for array in (*inputs, *formula.weights.values())]
    expected = TORCH_FORMS[op](torch.nn.functional, *tensors)
    upstream = np.random.default_rng(0).standard_normal(expected.shape)
    got, pullback = formula.vjp(*inputs)
    gradients = pullback(upstream)
    theirs = torch.autograd.grad(expected, tensors, torch.tensor(upstream))
    for mine, other in zip((got, *gradients.inputs, *gradients.weights.values()), (expected, *theirs), strict=True):
        np.testing.assert_allclose(mine, other.detach().numpy(), rtol=1e-11, atol=1e-12)


@pytest.mark.parametrize("op", ["dense", "batch_matmul", "dilation2d"])
def test_golden_values(op, root):
    path = root.parent / "shared" / "golden" / f"{op}.json"
    if not path.exists():
        pytest.skip("the golden values are not beside this checkout")
    for pair in json.loads(path.read_text()):
        layer = nh.layers.CATALOGUE[op](**pair["attrs"])
        inputs = {name: np.array(value, pair["dtype"]) for name, value in pair["inputs"].items()}
        for form in (layer, layer.independent_reference()):
            np.testing.assert_allclose(form(**inputs), pair["expected"]["out"], pair["rtol"], pair["atol"])


def test_dilation_pads_with_zero_and_a_border_win_feeds_only_the_weight():
    layer = nh.layers.Dilation2d(np.array([[[1, 0]]], np.float32), padding=(0, 1, 0, 0))
    for form in (layer, layer.independent_reference()):
        out, pullback = form.vjp(np.array([[[[-5, -4]]]], np.float32))
        gradients = pullback(np.array([[[[10, 100]]]], np.float32))
        assert out.ravel().tolist() == [1, -4]
        assert gradients.inputs[0].ravel().tolist() == [100, 0]  # the tie goes to the first tap
        assert gradients.weights["weight"].ravel().tolist() == [110, 0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nh.layers.Dense()(np.ones((2, 3)), np.ones((4, 5))), r"got shapes \(2, 3\) and \(4, 5\)"),
        (lambda: nh.layers.Dilation2d(data_layout="NHWC"), "NHWC with HWI"),
        (lambda: nh.layers.Dilation2d(dilations=(0, 1)), "at least 1"),
        (lambda: nh.layers.MaxPool2d(5)(np.ones((1, 1, 3, 3))), "doesn't fit an image"),
    ],
)
def test_invalid_use_is_refused(call, message):
    with pytest.raises(nh.UsageError, match=message):
        call()
