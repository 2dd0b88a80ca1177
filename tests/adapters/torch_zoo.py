"""Stock `torch.nn` modules, each with inputs that suit it. All must be ok with no option set."""

import numpy as np
import torch
from torch import nn

import notebook_harness as nh

ROWS = [("batch", "n")]
FEATURES = [("batch", 12)]
SIGNAL, IMAGE, VOLUME = [("batch", 4, "n")], [("batch", 4, 7, 6)], [("batch", 2, 5, 4, 6)]
TOKENS = ("batch", 5, 8)
PAIR = ROWS * 2


def labels(*shape, classes):
    return nh.Input(shape, "int64", 0, classes)


def signs(*shape):
    return nh.Input(shape, make=lambda rng, sizes: rng.choice([-1.0, 1.0], [sizes[n] for n in shape]), grad=False)


def unit(low=0.05, high=0.95, grad=True):
    return nh.Input(("batch", "n"), low=low, high=high, grad=grad)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


ACTIVATIONS = """CELU ELU GELU Hardshrink Hardsigmoid Hardswish Hardtanh Identity LeakyReLU LogSigmoid Mish PReLU
ReLU ReLU6 SELU SiLU Sigmoid Softplus Softshrink Softsign Tanh Tanhshrink Dropout AlphaDropout""".split()

#: By class name: a function that builds the module, and its inputs.
ZOO = {name: (getattr(nn, name), ROWS) for name in ACTIVATIONS} | {
    "Threshold": (lambda: nn.Threshold(0.25, -1.0), ROWS),
    "RReLU": (lambda: nn.RReLU().eval(), ROWS),
    "GLU": (nn.GLU, FEATURES),
    "Softmax": (lambda: nn.Softmax(-1), ROWS),
    "Softmin": (lambda: nn.Softmin(-1), ROWS),
    "LogSoftmax": (lambda: nn.LogSoftmax(-1), ROWS),
    "Softmax2d": (nn.Softmax2d, IMAGE),
    "Dropout2d": (nn.Dropout2d, IMAGE),
    "Linear": (lambda: nn.Linear(12, 7), FEATURES),
    "Bilinear": (lambda: nn.Bilinear(12, 5, 3), [*FEATURES, ("batch", 5)]),
    "Sequential": (lambda: nn.Sequential(nn.Linear(12, 32), nn.ReLU(True), nn.Linear(32, 16), nn.ReLU()), FEATURES),
    "Conv1d": (lambda: nn.Conv1d(4, 6, 3, padding=1), SIGNAL),
    "Conv2d": (lambda: nn.Conv2d(4, 6, 3, stride=2, padding=1, groups=2), IMAGE),
    "Conv3d": (lambda: nn.Conv3d(2, 3, 2), VOLUME),
    "ConvTranspose1d": (lambda: nn.ConvTranspose1d(4, 3, 3, stride=2), SIGNAL),
    "ConvTranspose2d": (lambda: nn.ConvTranspose2d(4, 3, 2), IMAGE),
    "Unfold": (lambda: nn.Unfold(2), IMAGE),
    "Fold": (lambda: nn.Fold((4, 5), 2), [("batch", 8, 12)]),
    "BatchNorm1d": (lambda: nn.BatchNorm1d(12), FEATURES),
    "BatchNorm2d": (lambda: nn.BatchNorm2d(4), IMAGE),
    "BatchNorm3d": (lambda: nn.BatchNorm3d(2).eval(), VOLUME),
    "GroupNorm": (lambda: nn.GroupNorm(2, 4), SIGNAL),
    "InstanceNorm1d": (lambda: nn.InstanceNorm1d(4, affine=True), SIGNAL),
    "InstanceNorm2d": (lambda: nn.InstanceNorm2d(4), IMAGE),
    "LayerNorm": (lambda: nn.LayerNorm(12), FEATURES),
    "RMSNorm": (lambda: nn.RMSNorm(12), FEATURES),
    "LocalResponseNorm": (lambda: nn.LocalResponseNorm(2), SIGNAL),
    "MaxPool1d": (lambda: nn.MaxPool1d(3, 2), SIGNAL),
    "MaxPool2d": (lambda: nn.MaxPool2d(2, return_indices=True), IMAGE),
    "MaxPool3d": (lambda: nn.MaxPool3d(2), VOLUME),
    "AvgPool1d": (lambda: nn.AvgPool1d(3, 2), SIGNAL),
    "AvgPool2d": (lambda: nn.AvgPool2d(3, 2, 1), IMAGE),
    "AdaptiveAvgPool1d": (lambda: nn.AdaptiveAvgPool1d(3), SIGNAL),
    "AdaptiveAvgPool2d": (lambda: nn.AdaptiveAvgPool2d(1), IMAGE),
    "AdaptiveMaxPool1d": (lambda: nn.AdaptiveMaxPool1d(3), SIGNAL),
    "AdaptiveMaxPool2d": (lambda: nn.AdaptiveMaxPool2d(2), IMAGE),
    "LPPool2d": (lambda: nn.LPPool2d(2, 2), IMAGE),
    "ReflectionPad2d": (lambda: nn.ReflectionPad2d(2), IMAGE),
    "ReplicationPad1d": (lambda: nn.ReplicationPad1d(2), SIGNAL),
    "CircularPad2d": (lambda: nn.CircularPad2d(1), IMAGE),
    "ZeroPad2d": (lambda: nn.ZeroPad2d(1), IMAGE),
    "PixelShuffle": (lambda: nn.PixelShuffle(2), IMAGE),
    "ChannelShuffle": (lambda: nn.ChannelShuffle(2), IMAGE),
    "Upsample": (lambda: nn.Upsample(scale_factor=2, mode="bilinear"), IMAGE),
    "Flatten": (lambda: nn.Flatten(0, 1), SIGNAL),
    "Embedding": (lambda: nn.Embedding(11, 6, padding_idx=0), [labels("batch", 5, classes=11)]),
    "EmbeddingBag": (lambda: nn.EmbeddingBag(11, 6), [labels("batch", 5, classes=11)]),
    "RNN": (lambda: nn.RNN(8, 6), [(5, "batch", 8)]),
    "GRU": (lambda: nn.GRU(8, 6, batch_first=True), [TOKENS]),
    "LSTM": (lambda: nn.LSTM(8, 6), [(5, 3, 8)]),
    "RNNCell": (lambda: nn.RNNCell(12, 6, nonlinearity="relu"), [*FEATURES, ("batch", 6)]),
    "GRUCell": (lambda: nn.GRUCell(12, 6), [*FEATURES, ("batch", 6)]),
    "LSTMCell": (lambda: nn.LSTMCell(12, 6), FEATURES),
    "MultiheadAttention": (lambda: nn.MultiheadAttention(8, 2, batch_first=True), [TOKENS] * 3),
    "TransformerEncoderLayer": (encoder_layer, [TOKENS]),
    "TransformerDecoderLayer": (lambda: nn.TransformerDecoderLayer(8, 2, 16).eval(), [(5, 3, 8), (4, 3, 8)]),
    "CosineSimilarity": (nn.CosineSimilarity, FEATURES * 2),
    "PairwiseDistance": (nn.PairwiseDistance, FEATURES * 2),
    "L1Loss": (nn.L1Loss, PAIR),
    "MSELoss": (nn.MSELoss, PAIR),
    "HuberLoss": (nn.HuberLoss, PAIR),
    "SmoothL1Loss": (lambda: nn.SmoothL1Loss(reduction="none"), PAIR),
    "CrossEntropyLoss": (nn.CrossEntropyLoss, [*ROWS, labels("batch", classes="n")]),
    "NLLLoss": (nn.NLLLoss, [*ROWS, labels("batch", classes="n")]),
    "BCELoss": (nn.BCELoss, [unit(), unit(0, 1)]),
    "BCEWithLogitsLoss": (nn.BCEWithLogitsLoss, [*ROWS, unit(0, 1)]),
    "KLDivLoss": (lambda: nn.KLDivLoss(reduction="batchmean"), [*ROWS, unit()]),
    "PoissonNLLLoss": (nn.PoissonNLLLoss, [unit(-3, 3), unit(0, 5)]),
    "GaussianNLLLoss": (nn.GaussianNLLLoss, [*PAIR, unit(0.5, 2)]),
    "SoftMarginLoss": (nn.SoftMarginLoss, [unit(-8, 8), signs("batch", "n")]),
    "MultiLabelSoftMarginLoss": (nn.MultiLabelSoftMarginLoss, [*ROWS, unit(0, 1)]),
    "HingeEmbeddingLoss": (nn.HingeEmbeddingLoss, [*ROWS, signs("batch", "n")]),
    "MarginRankingLoss": (nn.MarginRankingLoss, [("batch",), ("batch",), signs("batch")]),
    "CosineEmbeddingLoss": (nn.CosineEmbeddingLoss, [*FEATURES * 2, signs("batch")]),
    "TripletMarginLoss": (nn.TripletMarginLoss, FEATURES * 3),
}

#: Where torch is truly wrong, by module and dtype. test_torch_zoo.py shows the fault on its own.
OVERFLOWS = nh.Known("the product of two squared norms overflows", when=lambda case: case.values != "normal")
KNOWN = {("CosineEmbeddingLoss", "float16"): {"reference": OVERFLOWS, "differential": OVERFLOWS}}
DTYPES = ("float32", "float16", "bfloat16")
#: A gradient counts as really compared if a relative fault of this size would have shown, in the tested dtype.
SHOWN = {"float32": 1e-3, "float16": 0.05, "bfloat16": 0.25}


def spec(name, dtype, seed=0):
    build, inputs = ZOO[name]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        module = build()
    return nh.Spec(module, inputs, dtypes=[dtype], seed=seed, expect=KNOWN.get((name, dtype), {}))


def compared_gradients(report):
    """The smallest relative fault that would have shown, in the gradient for which that is largest."""
    best = {}
    for comparison in report["differential"].comparisons:
        if "float64" not in comparison.subject and comparison.sensitivity is not None:
            target = comparison.subject.removesuffix(", probed")
            best[target] = min(best.get(target, np.inf), comparison.sensitivity)
    return max(best.values(), default=np.inf)


def problem(report):
    if not report.ok or report["differential"].status not in ("passed", "xfailed"):
        return "\n".join(map(str, report.failures or [report["differential"]]))
    weak = compared_gradients(report) > SHOWN[report.spec.tested_dtypes[0]]
    return f"a gradient's fault shows only from {compared_gradients(report):.1g}" if weak else ""
