from dataclasses import dataclass

import numpy as np
from scipy import special

import notebook_harness as nh
from tests.faults import planted

ROWS = [("batch", "n")]


@planted("pairs", r"the output of pair 0 is wrong.*\n.*the pair stores 0\.2689")
def sigmoid_of_the_negative(faulty):
    def sigmoid(x):
        return special.expit(-x if faulty else x)

    return nh.Spec(sigmoid, [("batch", 3)], pairs=[([[-1.0, 0.0, 0.5]], [[0.2689, 0.5, 0.6225]])])


@planted("reference", r"the output is NaN throughout(.|\n)*offset-1000")
def softmax_maximum_starts_at_zero(faulty):
    def softmax(x):
        powers = np.exp(x - x.max(-1, keepdims=True, initial=0 if faulty else -np.inf))
        return powers / powers.sum(-1, keepdims=True)

    return nh.Spec(softmax, ROWS, reference=lambda x: special.softmax(x, -1))


@planted("reference", r"its float64 form gives")
def one_pass_variance(faulty):
    def normalise(x):
        mean = x.mean(-1, keepdims=True)
        variance = (x * x).mean(-1, keepdims=True) - mean * mean if faulty else x.var(-1, keepdims=True)
        return (x - mean) / np.sqrt(np.abs(variance) + 1e-5)

    return nh.Spec(normalise, ROWS)


@planted("reference", r"the reference gives")
def tanh_gelu_for_erf_gelu(faulty):
    def gelu(x):
        return 0.5 * x * (1 + (np.tanh(0.7978845608 * (x + 0.044715 * x**3)) if faulty else special.erf(x * 0.5**0.5)))

    return nh.Spec(gelu, ROWS, reference=nh.layers.GELU())


@planted("reference", r"the output is float64, but should be float32")
def silent_upcast(faulty):
    return nh.Spec(lambda x: x * (np.float64(2) if faulty else 2), ROWS, reference=lambda x: x + x)


@planted("batch", r"changes when the other samples in the batch change")
def normalised_over_the_whole_batch(faulty):
    return nh.Spec(lambda x: x - x.mean(None if faulty else -1, keepdims=True), ROWS)


@planted("batch", r"changes when the samples are reordered")
def depends_on_position(faulty):
    return nh.Spec(lambda x: x * (1 + faulty * 1e-3 * np.arange(len(x), dtype=x.dtype)[:, None]), ROWS)


@planted("batch", r"not the same bit for bit")
def order_of_sum_follows_the_batch_size(faulty):
    def total(x):
        return np.cumsum(x[:, ::-1] if faulty and len(x) > 2 else x, -1)[:, -1]

    return nh.Spec(total, ROWS, bitwise=True)


@dataclass
class Scale(nh.Layer):
    weight: np.ndarray
    averaged: bool = False

    def __post_init__(self):
        self.offset = 0.0

    def forward(self, x):
        return x * self.weight + self.offset

    def backward(self, grad, x):
        return grad * self.weight, {"weight": (grad * x).sum(0) / (len(x) if self.averaged else 1)}


@planted("batch", r"gradient of weight 'weight' is not the sum over a split batch")
def weight_gradient_averaged(faulty):
    return nh.Spec(Scale(np.ones(8, np.float32), averaged=faulty), [("batch", 8)])


@planted("serialization", r"after saving and loading, the output is off by a constant -0.25")
def setting_is_not_a_field(faulty):
    layer = Scale(np.ones(8, np.float32))
    layer.offset = 0.25 * faulty
    return nh.Spec(layer, [("batch", 8)])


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
