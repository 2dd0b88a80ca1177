"""NumPy layers that mix samples, misread views, keep state or lose it."""

from dataclasses import dataclass

import numpy as np
from scipy import special

import notebook_harness as nh
from tests.faults import ROWS, planted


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


@planted("batch", r"changes when the other samples in the batch change")
def slight_leak_from_the_next_sample(faulty):
    return nh.Spec(lambda x: np.tanh(x) + faulty * np.float32(1e-6) * np.roll(x, 1, 0), ROWS)


@planted("batch", r"changes when the other samples in the batch change")
def softmax_shifted_by_the_maximum_of_the_batch(faulty):
    def softmax(x):
        powers = np.exp(x - x.max(None if faulty else -1, keepdims=True))
        return powers / np.maximum(powers.sum(-1, keepdims=True), 1e-30)

    return nh.Spec(softmax, ROWS, reference=lambda x: special.softmax(x, -1))


@planted("batch", r"changes when the other samples in the batch change")
def leak_in_an_output_flattened_over_the_batch(faulty):
    return nh.Spec(lambda x: (x - x.mean((0, 1) if faulty else 1, keepdims=True)).reshape(-1, 5), [("batch", 3, 5)])


@planted("batch", r"gradient of input 0 changes when the other samples")
def backward_alone_mixes_samples(faulty):
    def backward(grad, x):
        return 2 * grad * (x + faulty * np.float32(1e-3) * x.mean(0))

    return nh.Spec(nh.Function(np.square, backward), ROWS)


@planted("batch", r"has shape")
def squeeze_drops_a_batch_of_one(faulty):
    return nh.Spec(lambda x: x.sum(1, keepdims=True).squeeze(None if faulty else 1), [("batch", 3, 5)])


@planted("layout", r"the output changes when input 0 is .*transposed")
def flattened_in_memory_order(faulty):
    return nh.Spec(lambda x: np.tanh(x.ravel("K" if faulty else "C")).reshape(x.shape), ROWS)


@planted("layout", r"the output changes when input 0 is")
def windows_from_assumed_strides(faulty):
    def moving_sum(x):
        rows, step = (x.shape[1] * x.itemsize, x.itemsize) if faulty else x.strides
        return np.lib.stride_tricks.as_strided(x, (len(x), 7, 2), (rows, step, step)).sum(-1)

    return nh.Spec(moving_sum, [("batch", 8)])


@planted("purity", r"forward overwrites input 0")
def forward_centres_its_input_in_place(faulty):
    def softmax(x):
        x = np.subtract(x, x.max(-1, keepdims=True), out=x if faulty else None)
        return special.softmax(x, -1)

    return nh.Spec(softmax, ROWS)


@planted("purity", r"forward overwrites input 0(.|\n)*(scale|offset)")
def only_large_inputs_are_clipped_in_place(faulty):
    return nh.Spec(lambda x: np.tanh(np.clip(x, -50, 50, out=x if faulty else None)), ROWS)


@planted("purity", r"backward overwrites its upstream gradient")
def backward_scales_its_upstream_in_place(faulty):
    return nh.Spec(nh.Function(np.sin, lambda g, x: np.multiply(g, np.cos(x), out=g if faulty else None)), ROWS)


@planted("purity", r"a later call overwrites the output of an earlier one")
def output_buffer_is_reused(faulty):
    buffers = {}

    def double(x):
        y = buffers.setdefault((x.shape, x.dtype), np.empty(x.shape, x.dtype))
        return np.multiply(x, 2, out=y if faulty else None)

    return nh.Spec(double, ROWS)


@planted("purity", r"stale when an input array is refilled")
def cache_keyed_on_the_arrays_identity(faulty):
    last = [None, None]

    def normalise(x):
        if not (faulty and last[0] is x):
            last[:] = x, np.sqrt((x * x).sum(-1, keepdims=True) + 1)
        return x / last[1]

    return nh.Spec(normalise, ROWS)


@planted("purity", r"is not what the very first call gave")
def global_table_grows_with_the_longest_input(faulty):
    longest = [64]

    def positions(x):
        longest[0] = max(longest[0] if faulty else 64, x.shape[1])
        return x + np.arange(x.shape[1], dtype=x.dtype) / longest[0]

    return nh.Spec(positions, ROWS)


@dataclass
class Remembering(nh.Layer):
    weight: np.ndarray
    slip: str = ""

    def __post_init__(self):
        self._peak, self._total = None, 0

    def forward(self, x):
        if self._peak is None or self.slip != "calibrates once":
            self._peak = np.sqrt((x * x).sum(-1, keepdims=True) + 1)
        if self.slip == "decays":
            self.weight *= 0.9999
        return x * self.weight / self._peak

    def backward(self, grad, x):
        self._total = self._total * (self.slip == "accumulates") + (grad * x / self._peak).sum(0)
        scaled = grad * self.weight / self._peak
        return scaled - x * (scaled * x).sum(-1, keepdims=True) / self._peak**2, {"weight": self._total}


def remembering(slip):
    return nh.Spec(Remembering(np.linspace(1, 2, 6, dtype=np.float32), slip), [("batch", 6)])


@planted("purity", r"depends on the call before")
def scale_from_the_first_call_is_kept(faulty):
    return remembering("calibrates once" * faulty)


@planted("purity", r"a call overwrites weight 'weight'")
def forward_changes_its_weight(faulty):
    return remembering("decays" * faulty)


@planted("purity", r"gradient of weight 'weight' changes when the same call is repeated")
def weight_gradient_is_never_cleared(faulty):
    return remembering("accumulates" * faulty)


@planted("serialization", r"after saving and loading")
def constructor_argument_is_not_saved(faulty):
    class Leaky(nh.Layer):
        def __init__(self, slope=0.01):
            setattr(self, "_slope" if faulty else "slope", slope)

        def forward(self, x):
            return np.maximum(x, x * (self._slope if faulty else self.slope))

    return nh.Spec(Leaky(0.2), ROWS)
