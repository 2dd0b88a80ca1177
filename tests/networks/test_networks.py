import numpy as np
import pytest

import notebook_harness as nh


def residual_in_torch(torch, x, w):
    F = torch.nn.functional
    hidden = F.relu(F.conv2d(x, w["conv1.weight"], w["bias1.bias"], padding=1))
    return F.relu(x + F.conv2d(hidden, w["conv2.weight"], w["bias2.bias"], padding=1))


def transformer_in_torch(torch, x, w):
    F = torch.nn.functional
    positions, width, heads, half = x.shape[1], 12, 3, 2
    angles = torch.outer(torch.arange(positions), 10000 ** -(torch.arange(half, dtype=torch.float64) / half))

    def rotated(t):
        turned = torch.complex(t[..., :half], t[..., half:]) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    normed = F.rms_norm(x, [width], w["norm1.weight"], 1e-6)
    q, k, v = (
        F.linear(normed, w[f"{n}.weight"]).unflatten(-1, (heads, -1)).transpose(1, 2) for n in ("query", "key", "value")
    )
    attended = F.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
    h = x + F.linear(attended.transpose(1, 2).flatten(2), w["project.weight"])
    m = F.rms_norm(h, [width], w["norm2.weight"], 1e-6)
    return h + F.linear(F.silu(F.linear(m, w["gate.weight"])) * F.linear(m, w["up.weight"]), w["down.weight"])


@pytest.mark.parametrize(
    ("build", "shape", "in_torch"),
    [
        (lambda: nh.layers.ResidualBlock(2), (2, 2, 4, 5), residual_in_torch),
        (lambda: nh.layers.TransformerBlock(12, 3, 7), (2, 5, 12), transformer_in_torch),
    ],
)
def test_the_block_is_wired_as_torch_would_have_it(build, shape, in_torch):
    torch = pytest.importorskip("torch")
    formula, rng = build().float64_form(), np.random.default_rng(0)
    x, upstream = rng.standard_normal((2, *shape))
    tensors = {name: torch.tensor(array, requires_grad=True) for name, array in {"x": x, **formula.weights}.items()}
    expected = in_torch(torch, tensors["x"], tensors)
    expected.backward(torch.tensor(upstream))
    got, pullback = formula.vjp(x)
    np.testing.assert_allclose(got, expected.detach(), rtol=1e-10, atol=1e-12)
    gradients = pullback(upstream)
    for name, tensor in tensors.items():
        np.testing.assert_allclose(
            {"x": gradients.inputs[0], **gradients.weights}[name], tensor.grad, rtol=1e-9, atol=1e-11
        )


def test_a_wrong_layer_put_into_a_block_is_named():
    block, sigmoid_gelu = nh.layers.TransformerBlock(), lambda x: x / (1 + np.exp(-1.702 * x))
    report = nh.validate(
        block.replaced(silu=sigmoid_gelu), [(2, 3, 8)], reference=block, checks="reference", case="float32,normal"
    )
    assert report["reference"].part == "silu"


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nh.layers.TransformerBlock(width=6, heads=2), "even width per head"),
        (lambda: nh.layers.TransformerBlock(heads=0), "positive sizes"),
        (lambda: nh.layers.ResidualBlock(0), "at least 1 channel"),
    ],
)
def test_invalid_sizes_are_refused(build, message):
    with pytest.raises(nh.UsageError, match=message):
        build()
