"""Two speed targets, as ratios of CPU times taken in one process, on one thread.

- On 10,000 inputs, `differential` is 300 times as fast as `gradcheck` on one case, and 30 times with its sweep.
- A small torch module is validated in about the time that `import torch` takes.

    python benchmarks/validation_speed.py
"""

import importlib
import statistics
import sys
import time

import notebook_harness as nh

ONE_CASE, WHOLE_SWEEP = 300, 30


def seconds(work, repeats=1):
    times = []
    for _ in range(repeats):
        start = time.process_time()
        assert work()
        times.append(time.process_time() - start)
    return statistics.median(times)


def main() -> int:
    importing = seconds(lambda: importlib.import_module("torch"))
    torch = sys.modules["torch"]
    torch.set_num_threads(1)
    nn = torch.nn
    modules = {
        "LayerNorm, the process's first": (nn.LayerNorm(64), ("batch", 64)),
        "Linear, ReLU, Linear": (nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10)), ("batch", 32)),
        "Conv2d": (nn.Conv2d(3, 8, 3), ("batch", 3, 8, 8)),
        "LSTM": (nn.LSTM(8, 16), (5, "batch", 8)),
        "TransformerEncoderLayer": (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), ("batch", 5, 16)),
    }
    print(f"import torch: {importing:.2f} s")
    ratios = []
    for name, (module, shape) in modules.items():
        took = seconds(lambda module=module, shape=shape: nh.validate(module, [shape]))
        ratios.append(took / importing)
        print(f"{name}: {took:.2f} s, {ratios[-1]:.2f} of that", flush=True)

    softmax, x = nn.Softmax(-1), torch.randn(100, 100, dtype=torch.float64, requires_grad=True)
    spec = nh.Spec(softmax, [(100, 100)], checks=["differential"])
    theirs = seconds(lambda: torch.autograd.gradcheck(softmax, (x,)))
    one, sweep = seconds(lambda: nh.validate(spec, case="float32,normal"), 9), seconds(lambda: nh.validate(spec), 3)
    print(f"gradcheck, softmax of 100 × 100: {theirs:.1f} s")
    print(f"differential, one case: {one * 1e3:.0f} ms, {theirs / one:.0f} times as fast (target {ONE_CASE})")
    print(f"differential, whole sweep: {sweep * 1e3:.0f} ms, {theirs / sweep:.0f} times as fast (target {WHOLE_SWEEP})")
    return int(theirs / one < ONE_CASE or theirs / sweep < WHOLE_SWEEP or statistics.median(ratios) > 1)


if __name__ == "__main__":
    sys.exit(main())
