"""NumPy layers whose outputs are wrong."""

from dataclasses import dataclass

import numpy as np
from scipy import special

import notebook_harness as nh
from tests.faults import ROWS, planted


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


def layer_norm(x, eps=1e-5, ddof=0):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, ddof=ddof, keepdims=True) + eps)


@planted("reference", r"the output is (wrong|off)(.|\n)*float16")
def sum_kept_in_float16(faulty):
    def total(x):
        return np.cumsum(x, -1, dtype=x.dtype if faulty else np.float32)[:, -1].astype(x.dtype)

    return nh.Spec(total, ROWS, reference=lambda x: x.sum(-1), dtypes=["float16"])


@planted("reference", r"its float32 form gives")
def float16_sum_in_a_layer_that_refuses_float64(faulty):
    def total(x):
        if x.dtype == np.float64:
            raise TypeError("float16 or float32 only")
        return np.cumsum(x, -1, dtype=x.dtype if faulty else np.float32)[:, -1].astype(x.dtype)

    return nh.Spec(total, ROWS, dtypes=["float16"])


@planted("reference", r"constant factor of 0\.59375")
def padding_counted_in_the_mean(faulty):
    def mean(x):
        padded = np.pad(x, [(0, 0), (0, -x.shape[1] % 32)])
        return padded.sum(-1) / (padded if faulty else x).shape[1]

    return nh.Spec(mean, ROWS, reference=lambda x: x.mean(-1))


@planted("reference", r"the output is zero")
def small_output_is_all_zeros(faulty):
    return nh.Spec(lambda x: special.softmax(x, -1) * (not faulty), [("batch", 4096)], reference=softmax)


def softmax(x):
    return special.softmax(x, -1)


@planted("reference", r"the reference gives")
def another_epsilon(faulty):
    return nh.Spec(lambda x: layer_norm(x, 1e-6 if faulty else 1e-5), [("batch", 256)], reference=layer_norm)


@planted("reference", r"constant factor of 0\.9995")
def variance_over_n_minus_one(faulty):
    return nh.Spec(lambda x: layer_norm(x, ddof=int(faulty)), [("batch", 1000)], reference=layer_norm)


def masked_softmax(guarded):
    def layer(x):
        top = x.max(-1, keepdims=True)
        powers = np.exp(x - (np.where(np.isinf(top), 0, top) if guarded else top))
        total = powers.sum(-1, keepdims=True)
        return powers / np.where(total == 0, 1, total)

    return layer


@planted("reference", r"the output is NaN(.|\n)*infinite")
def fully_masked_row_is_nan(faulty):
    scores = nh.Input(("batch", "n"), low=-np.inf)
    return nh.Spec(masked_softmax(not faulty), [scores], reference=lambda x: np.nan_to_num(softmax(x)))


@planted("pairs", r"NaN in its last row only")
def fully_masked_row_in_a_stored_pair(faulty):
    pair = (np.array([[0, 0], [-np.inf, -np.inf]], np.float32), np.array([[0.5, 0.5], [0, 0]], np.float32))
    return nh.Spec(masked_softmax(not faulty), [("batch", 2)], pairs=[pair])


@planted("reference", r"finite, though it should be NaN")
def nan_is_swallowed(faulty):
    return nh.Spec(lambda x: np.sqrt(np.fmax(x, 0) if faulty else x), ROWS, reference=np.sqrt)


@planted("reference", r"the output is infinite")
def softplus_overflows(faulty):
    def softplus(x):
        return np.log1p(np.exp(x)) if faulty else np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))

    return nh.Spec(softplus, ROWS, reference=lambda x: np.logaddexp(x, 0))


@planted("reference", r"the output is NaN(.|\n)*scale1000")
def maximum_of_the_first_tile_only(faulty):
    def layer(x):
        powers = np.exp(x - (x[:, :32] if faulty else x).max(-1, keepdims=True))
        return powers / powers.sum(-1, keepdims=True)

    return nh.Spec(layer, ROWS, reference=softmax)


@planted("reference", r"n=(128|256)")
def fast_path_for_whole_tiles_is_wrong(faulty):
    def total(x):
        tiled = x.shape[1] % 128 == 0
        return x.reshape(len(x), -1, 128)[:, :, : 128 - faulty].sum((1, 2)) if tiled else x.sum(1)

    return nh.Spec(total, ROWS, reference=lambda x: x.sum(1))


@planted("reference", r"batch=8 n=8")
def axis_guessed_from_its_size(faulty):
    def shift(x, bias):
        return x + (bias[:, None] if faulty and len(bias) == len(x) else bias)

    return nh.Spec(shift, [("batch", "n"), ("n",)], reference=np.add)


@planted("reference", r"ties")
def ties_go_to_the_last_index(faulty):
    def argmax(x):
        return x.shape[1] - 1 - x[:, ::-1].argmax(-1) if faulty else x.argmax(-1)

    return nh.Spec(argmax, ROWS, reference=lambda x: x.argmax(-1))


@planted("reference", r"in the wrong order|transposed")
def reshape_for_transpose(faulty):
    def swap(x):
        return x.reshape(len(x), x.shape[2], x.shape[1]) if faulty else x.transpose(0, 2, 1)

    return nh.Spec(swap, [("batch", 5, 7)], reference=lambda x: x.swapaxes(1, 2))


@planted("reference", r"last column only")
def large_column_hides_a_small_one(faulty):
    scales = np.array([1e5, 1, 1, 1e-3])
    used = (scales * [1, 1, 1, 1 + faulty / 100]).astype(np.float32)
    return nh.Spec(lambda x: x * used, [("batch", 4)], reference=lambda x: x * scales)


@planted("reference", r"the reference gives")
def slight_error_in_a_large_image(faulty):
    slope = np.float32(0.1 + faulty * 2e-5)
    image = nh.Input((2, 3, 128, 128))
    return nh.Spec(lambda x: np.maximum(x, slope * x), [image], reference=lambda x: np.maximum(x, 0.1 * x))


@dataclass
class Normalise(nh.Layer):
    gain: np.ndarray
    mean: np.ndarray
    ignores: str = ""
    stateful = ("mean",)

    def forward(self, x):
        return (x - self.mean * (self.ignores != "mean")) * self.gain ** (self.ignores != "gain")


def fresh_normalise(ignores):
    layer = Normalise(np.ones(6, np.float32), np.zeros(6, np.float32), ignores)
    return nh.Spec(layer, [("batch", 6)], reference=lambda x, gain, mean: (x - mean) * gain)


@planted("reference", r"random-weights")
def gain_of_ones_is_ignored(faulty):
    return fresh_normalise("gain" * faulty)


@planted("reference", r"random-weights")
def running_mean_of_zeros_is_ignored(faulty):
    return fresh_normalise("mean" * faulty)


@planted("reference", r"batch=33 .*; batch=32 passes")
def rows_past_the_first_block_are_dropped(faulty):
    def double(x):
        y = np.zeros_like(x)
        rows = slice(32 if faulty else None)
        y[rows] = 2 * x[rows]
        return y

    return nh.Spec(double, [("batch", 2048)], reference=lambda x: 2 * x)
