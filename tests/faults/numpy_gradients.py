"""NumPy layers whose gradients are wrong."""

from dataclasses import dataclass

import numpy as np
from scipy import special

import notebook_harness as nh
from tests.faults import ROWS, planted


@planted("differential", r"gradient of input 0 is zero in its last column only(.|\n)*n=33")
def gradient_misses_the_tail(faulty):
    def backward(grad, x):
        d_x = grad * np.cos(x)
        d_x[:, 32:] *= not faulty
        return d_x

    return nh.Spec(nh.Function(np.sin, backward), ROWS)


@planted("differential", r"constant factor of 1\.001")
def gradient_off_by_a_thousandth(faulty):
    return nh.Spec(nh.Function(np.tanh, lambda grad, x: grad * (1 - np.tanh(x) ** 2) * (1 + faulty / 1000)), [(4, 9)])


@planted("differential", r"at \[61, 7\]")
def one_wrong_element_in_ten_thousand(faulty):
    def backward(grad, x):
        d_x = grad * np.cos(x)
        d_x[61, 7] *= 1 + faulty / 10
        return d_x

    return nh.Spec(nh.Function(np.sin, backward), [(100, 100)], batched=False)


@planted("differential", r"gradient of input 1 has shape")
def broadcast_gradient_not_summed(faulty):
    return nh.Spec(nh.Function(np.add, lambda g, x, b: (g, g if faulty else g.sum(0))), [("batch", "n"), ("n",)])


@planted("differential", r"gradient of input 'table' is")
def gather_overwrites_repeated_indices(faulty):
    def backward(grad, table, indices):
        d_table = np.zeros_like(table)
        d_table.__setitem__(indices, grad) if faulty else np.add.at(d_table, indices, grad)
        return d_table, None

    inputs = {"indices": nh.Input(("batch",), "int64", 0, "rows"), "table": ("rows", 4)}
    return nh.Spec(nh.Function(lambda table, indices: table[indices], backward), inputs)


@planted("differential", r"gradient of input 0 is NaN")
def gradient_is_nan_on_the_kink(faulty):
    return nh.Spec(nh.Function(np.abs, lambda grad, x: grad * (x / np.abs(x) if faulty else np.sign(x))), ROWS)


@planted("differential", r"gradient of input 0 is wrong")
def backward_ignores_the_upstream_gradient(faulty):
    return nh.Spec(nh.Function(np.sin, lambda grad, x: np.cos(x) * (1 if faulty else grad)), ROWS)


@planted("differential", r"constant factor of 2")
def wrong_gradients_of_size_one_millionth(faulty):
    return nh.Spec(
        nh.Function(lambda x: 1e-6 * np.sin(x), lambda grad, x: (1 + faulty) * 1e-6 * grad * np.cos(x)), ROWS
    )


@planted("differential", r"gradient of input 1 is off by a constant factor of 2")
def small_gradient_beside_a_large_one_in_float32_only(faulty):
    def forward(x, y):
        return (x + 1e-6 * np.sin(y)).astype(np.float32)

    layer = nh.Function(forward, lambda grad, x, y: (grad, (1 + faulty) * 1e-6 * grad * np.cos(y)))
    return nh.Spec(layer, ROWS * 2, reference=lambda x, y: x + 1e-6 * np.sin(y))


@planted("differential", r"one element\n  at \[17, 80\]")
def one_wrong_element_in_float16(faulty):
    def backward(grad, x):
        d_x = grad * np.exp(np.tanh(x)) * (1 - np.tanh(x) ** 2) + grad
        d_x[17, 80] *= 1 + faulty / 10
        return d_x

    def forward(x):
        return np.exp(np.tanh(x)) + x

    return nh.Spec(nh.Function(forward, backward), [(100, 100)], reference=forward, dtypes=["float16"], batched=False)


@planted("differential", r"zero in column 40 only")
def one_dead_column_in_a_large_gradient(faulty):
    def backward(grad, x):
        return grad * np.cos(x) * (np.arange(64) != (40 if faulty else -1))

    return nh.Spec(nh.Function(np.sin, backward), [(48, 64)], batched=False)


@planted("differential", r"constant factor of 4 \(batch\)")
def mean_loss_gradient_is_not_divided_by_the_batch(faulty):
    loss = nh.Function(lambda x: (x * x).sum(1).mean(), lambda grad, x: 2 * grad * x / (1 if faulty else len(x)))
    return nh.Spec(loss, ROWS)


@planted("differential", r"ties")
def every_tied_maximum_gets_the_whole_gradient(faulty):
    def backward(grad, x):
        top = (x == x.max(-1, keepdims=True)).astype(x.dtype)
        return grad[:, None] * top / (1 if faulty else top.sum(-1, keepdims=True))

    return nh.Spec(nh.Function(lambda x: x.max(-1), backward), ROWS)


@planted("differential", r"offset\+|scale10")
def relu6_gradient_forgets_the_ceiling(faulty):
    def backward(grad, x):
        return grad * ((x > 0) & (faulty | (x < 6)))

    return nh.Spec(nh.Function(lambda x: np.clip(x, 0, 6), backward), ROWS)


@planted("differential", r"doesn't scale with the upstream gradient")
def backward_clips_its_upstream_gradient(faulty):
    return nh.Spec(nh.Function(np.sin, lambda g, x: (np.clip(g, -5, 5) if faulty else g) * np.cos(x)), ROWS)


@planted("differential", r"the gradient of input 0 is")
def backward_rounds_to_half_precision(faulty):
    def backward(grad, x):
        return (grad.astype(np.float16) if faulty else grad) * np.cos(x)

    return nh.Spec(nh.Function(np.sin, backward), ROWS)


@planted("differential", r"gradient of input 0 is wrong")
def softmax_gradient_keeps_only_the_diagonal(faulty):
    def backward(grad, x):
        y = special.softmax(x, -1)
        return y * (grad - (grad * y if faulty else (grad * y).sum(-1, keepdims=True)))

    return nh.Spec(nh.Function(lambda x: special.softmax(x, -1), backward), ROWS)


@planted("differential", r"gradient of input 0 is")
def dropout_draws_a_new_mask_for_its_backward(faulty):
    masks = []

    def forward(x):
        masks[:] = [np.random.random(x.shape) < 0.5]
        return 2 * x * masks[0]

    return nh.Spec(nh.Function(forward, lambda grad, x: forward(grad) if faulty else 2 * grad * masks[0]), ROWS)


@dataclass
class Square(nh.Layer):
    weight: np.ndarray
    bias: np.ndarray
    slip: str = ""

    def forward(self, x):
        return x @ self.weight + self.bias

    def backward(self, grad, x):
        d_weight = grad.T @ x if self.slip == "transposed" else x.T @ grad
        d_bias = grad.mean(0) if self.slip == "averaged" else grad.sum(0)
        return grad @ self.weight.T, {"weight": d_weight, "bias": d_bias}


def square(slip):
    weight = np.random.default_rng(0).standard_normal((6, 6), np.float32)
    return nh.Spec(Square(weight, np.zeros(6, np.float32), slip), [("batch", 6)])


@planted("differential", r"gradient of weight 'weight' is transposed")
def square_weight_gradient_is_transposed(faulty):
    return square("transposed" * faulty)


@planted("differential", r"gradient of weight 'bias' is off by a constant factor of 0\.25 \(1/batch\)")
def bias_gradient_averaged(faulty):
    return square("averaged" * faulty)


@planted("differential", r"n=33 ")
def gradient_is_wrong_beside_outputs_that_are_nan(faulty):
    def backward(grad, x):
        return grad / (2 * np.sqrt(x)) * (1 + faulty * (x.shape[1] == 33))

    return nh.Spec(nh.Function(np.sqrt, backward), [nh.Input(("batch", "n"), make=mostly_positive)])


def mostly_positive(rng, sizes):
    x = rng.uniform(0.5, 2, (sizes["batch"], sizes["n"]))
    x[:, 1::7] *= -1
    return x
