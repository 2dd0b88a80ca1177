"""A large layer fits in memory, and a named axis makes no stock module much slower to validate than LayerNorm.

    python benchmarks/real_sizes.py

Times are CPU times on one thread. It exits 1 if a target is missed or a report is not ok.
"""

import resource
import sys
import time

import torch
from torch import nn
from transformers import T5Config
from transformers.models.t5.modeling_t5 import T5Attention

import notebook_harness as nh

MOST_TIMES, MOST_GIB = 15, 2.5
TOKENS = ("batch", "n", 16)


def modules():
    t5 = T5Config(d_model=16, d_kv=4, num_heads=4)
    return {
        "MultiheadAttention": (nn.MultiheadAttention(16, 2, batch_first=True), [TOKENS] * 3),
        "TransformerEncoderLayer": (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), [TOKENS]),
        "TransformerDecoderLayer": (nn.TransformerDecoderLayer(16, 2, 32, batch_first=True), [TOKENS] * 2),
        "T5Attention": (T5Attention(t5, has_relative_attention_bias=True).eval(), [TOKENS]),
        "RNN": (nn.RNN(16, 16, batch_first=True), [TOKENS]),
        "GRU": (nn.GRU(16, 16, batch_first=True), [TOKENS]),
        "LSTM": (nn.LSTM(16, 16, batch_first=True), [TOKENS]),
        "Conv2d": (nn.Conv2d(3, 8, 3, padding=1), [("batch", 3, "height", "width")]),
    }


def timed(module, inputs):
    start = time.process_time()
    report = nh.validate(module, inputs)
    if not report.ok:
        print(report)
    return time.process_time() - start, report.ok


def main() -> int:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    base = min(timed(nn.LayerNorm(16), [TOKENS])[0] for _ in range(2))
    print(f"LayerNorm: {base:.2f} s")
    held = []
    for name, (module, inputs) in modules().items():
        seconds, ok = timed(module, inputs)
        held.append(ok and seconds <= MOST_TIMES * base)
        print(f"{name}: {seconds:.1f} s, {seconds / base:.1f} times that (target {MOST_TIMES})", flush=True)
    seconds, ok = timed(nn.Linear(4096, 4096), [("batch", 4096)])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"Linear(4096, 4096): {seconds:.0f} s, {peak:.2f} GiB at the peak (target {MOST_GIB})")
    return int(not (all(held) and ok and peak <= MOST_GIB))


if __name__ == "__main__":
    sys.exit(main())
