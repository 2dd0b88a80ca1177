"""Each built-in layer's kernels beside torch's, in float32, forward and backward.

On a GPU it prints our speed as a share of torch's. The aim is 80% for memory-bound layers, and 50% for dense.
Both sides are timed by events, with a cold cache. Our backward recomputes what torch saved from its forward.

With no GPU nothing is timed. It prints the emulator's counters for a smaller problem: the bytes that threads
asked for, over the size of the operands and results; the bytes in the sectors that they touched, over the bytes
asked for (1 is fully coalesced, and less means that lanes share addresses); and bank conflicts per shared request.

    python benchmarks/kernel_speed.py [LAYER ...] [--batch N] [--device cuda|emulator]
"""

import argparse
import statistics
import sys

import numpy as np

from notebook_harness import layers
from notebook_harness.core import values
from notebook_harness.core.case import Case
from notebook_harness.cuda import session

REPEATS = 9
BATCH = {"cuda": 256, "emulator": 2}
MEMORY_BOUND_AIM = 0.8
#: The layers that are not memory-bound, with their aim if they have one.
AIMS = {
    "dense": 0.5,
    **dict.fromkeys(["batch_matmul", "conv2d", "gramian", "causal_attention", "argsort", "topk"]),
    **dict.fromkeys(["sparse_dense", "sparse_dense_padded"]),
}
SECTOR_BYTES = 32
#: More than any card's L2 cache.
FLUSHED_BYTES = 2**28


def workload(op, batch):
    """A layer and its inputs. A sample holds about 32,768 values."""
    rng, kind, rows = np.random.default_rng(0), layers.CATALOGUE[op], 32 * batch

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    def drawn(**sizes):
        spec = kind.spec()
        return spec.subject, *values.draw_inputs(spec, Case(sizes, "float32")).values()

    x, vector, images, heads = normal(rows, 1024), normal(1024), normal(batch, 8, 64, 64), (batch, 4, 128, 64)
    recipes = {
        "sqrt log": lambda: (kind(), np.abs(x) + 1),
        "add multiply mse_loss concat": lambda: (kind(), x, normal(*x.shape)),
        "bias scale rms_norm": lambda: (kind(), x, vector),
        "layer_norm": lambda: (kind(), x, vector, vector),
        "batch_norm": lambda: (kind(training=True), images.reshape(batch, 128, -1), vector[:128], vector[:128]),
        "sum mean max": lambda: (kind(-1), x),
        "transpose max_pool2d avg_pool2d": lambda: (kind(), images),
        "gramian": lambda: (kind(), normal(batch, 64, 512)),
        "conv2d": lambda: (kind(padding=1), normal(batch, 32, 32, 32), normal(32, 32, 3, 3)),
        "dilation2d": lambda: (kind(padding=1), images, normal(8, 3, 3)),
        "dense": lambda: (kind(), x, normal(min(rows, 1024), 1024)),
        "batch_matmul": lambda: (kind(), normal(batch, 128, 128), normal(batch, 128, 128)),
        "cross_entropy_loss": lambda: (kind(), x, rng.integers(0, 1024, rows)),
        "embedding": lambda: (kind(), rng.integers(0, rows, rows), x),
        "rotary_embedding": lambda: (kind(), normal(*heads)),
        "causal_attention": lambda: (kind(), normal(*heads), normal(*heads), normal(*heads)),
        "topk": lambda: (kind(8), x),
        "sparse_dense sparse_dense_padded": lambda: drawn(batch=rows, k=1024, entries=8192, offsets=129),
        "sparse_transpose": lambda: drawn(entries=4096 * batch, offsets=1025),
        "multibox_prior": lambda: drawn(h=rows, w=32),
        "multibox_transform_loc": lambda: drawn(batch=batch, classes=21, anchors=1024, coordinates=4096),
        "get_valid_counts non_max_suppression": lambda: drawn(batch=batch, boxes=1024),
    }
    layer, *inputs = next((recipe for ops, recipe in recipes.items() if op in ops.split()), lambda: (kind(), x))()
    return layer, tuple(inputs)


def passes(layer, inputs):
    """Forward and, if there is one, backward: each as a call, with the arrays that it is given."""
    yield "forward", lambda: layer(*inputs), inputs
    if layer.has_backward():
        upstream = layer.independent_reference()(*inputs)
        given = (*inputs, upstream[0] if isinstance(upstream, tuple) else upstream)
        yield "backward", lambda: layer.backward(upstream, *inputs).inputs, given


def launches(call, **how):
    with session.using(log=(log := []), **how):
        return call(), log


def count(op, batch):
    layer, inputs = workload(op, batch)
    for name, call, given in passes(layer, inputs):
        results, log = launches(call, device="emulator", counters=True)
        arrays = (*given, *(results if isinstance(results, tuple) else [results]))
        moved, sectors, shared, conflicts = (
            sum(getattr(launch.counters, figure) for launch in log)
            for figure in ("bytes_moved", "sectors", "shared_requests", "bank_conflicts")
        )
        size = sum(array.nbytes for array in arrays if array is not None)
        figures = moved / size, sectors * SECTOR_BYTES / moved, conflicts / max(shared, 1)
        print(f"{op:24}{name:10}{len(log):9}" + "".join(f"{figure:12.2f}" for figure in figures), flush=True)


def torch_calls(layer, inputs, device):
    """torch's forward and backward on the same operands, if it has the layer."""
    import torch
    from torch_forms import FORMS, RANDOM_FORMS

    if not (form := {**FORMS, **RANDOM_FORMS}.get(layer.op)):
        return {}
    operands = layer.operands(inputs, {})
    tensors = [x if x is None else torch.tensor(x, device=device, requires_grad=x.dtype.kind == "f") for x in operands]
    out, wanted = form(layer, *tensors), [tensor for tensor in tensors if tensor is not None and tensor.requires_grad]
    upstream = torch.ones_like(out)
    return {
        "forward": lambda: form(layer, *tensors),
        "backward": lambda: torch.autograd.grad(out, wanted, upstream, retain_graph=True),
    }


def torch_seconds(call):
    import torch

    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.zeros(FLUSHED_BYTES, dtype=torch.uint8, device="cuda")
    start.record()
    call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1000


def our_seconds(call):
    return sum(launch.gpu_seconds for launch in launches(call, device="cuda", timing=True)[1])


def race(op, batch):
    """Whether each pass meets its aim."""
    (layer, inputs), aim, met = workload(op, batch), AIMS.get(op, MEMORY_BOUND_AIM), True
    rivals = torch_calls(layer, inputs, "cuda")
    for name, call, _ in passes(layer, inputs):
        # The two sides take turns. The first round only warms up.
        rounds = [(our_seconds(call), torch_seconds(rivals[name]) if rivals else np.nan) for _ in range(1 + REPEATS)]
        ours, theirs = (statistics.median(times) for times in zip(*rounds[1:], strict=True))
        missed = bool(aim and theirs / ours < aim)
        beside = f"{theirs * 1e6:12.1f}{theirs / ours:8.0%}" if rivals else f"{'none':>12}"
        print(f"{op:24}{name:10}{ours * 1e6:12.1f}{beside}" + (f"  below {aim:.0%}" if missed else ""), flush=True)
        met &= not missed
    return met


def main():
    built_in = [op for op, kind in layers.CATALOGUE.items() if issubclass(kind, layers.BuiltIn)]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("layers", nargs="*", default=built_in)
    parser.add_argument("--batch", type=int)
    parser.add_argument("--device")
    options = parser.parse_args()
    if strays := set(options.layers) - set(built_in):
        parser.error(f"no such layer: {', '.join(strays)}")
    device = session.choose_device(options.device)
    batch = options.batch or BATCH[device]
    if device == "emulator":
        print("On the emulator, so nothing is timed.")
        print(f"{'layer':24}{'pass':10}{'launches':>9}{'bytes':>12}{'sectors':>12}{'conflicts':>12}")
        for op in options.layers:
            count(op, batch)
        return 0
    import torch

    if not torch.cuda.is_available():
        parser.error("this build of torch can't use the GPU")
    torch.backends.cudnn.allow_tf32 = False
    print(f"{torch.cuda.get_device_name()}\n{'layer':24}{'pass':10}{'ours, µs':>12}{'torch, µs':>12}{'speed':>8}")
    return int(bool([op for op in options.layers if not race(op, batch)]))


if __name__ == "__main__":
    sys.exit(main())
