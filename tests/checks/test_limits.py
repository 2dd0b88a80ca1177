"""Each limit, beside a twin that doesn't have it."""

import os
import re
import signal

import numpy as np
import pytest
import torch
from torch import nn

import notebook_harness as nh

ROWS = [("batch", "n")]
ROW_BY_ROW = """__global__ void rows(float* y, const float* x, long long count, int n) {
  if (GUARD) return;
  auto start = START;
  for (int j = threadIdx.x; j < n; j += 32) y[start + j] = 2 * x[FROM + j];
}"""
SOUND = {"START": "(long long)blockIdx.x * n", "FROM": "start", "GUARD": "false"}


def doubling(guards_empty=True, prepare=np.ascontiguousarray, **defines):
    kernel = nh.Kernel.from_source(ROW_BY_ROW, "rows", defines=SOUND | defines)

    def layer(x):
        y = nh.empty(x.shape, x.dtype)
        if x.size or not guards_empty:
            kernel(y, prepare(x), *x.shape, grid=len(x), block=32)
        return y

    return layer


def topics(report):
    assert report.ok, report
    return [limit.partition(": ")[0] for limit in report.limits]


def on_the_gpu(layer, inputs=ROWS, **options):
    return nh.validate(layer, inputs, checks=["gpu"], **options)


def test_a_sound_kernel_has_none():
    report = on_the_gpu(doubling(), strict=True)
    assert topics(report) == [] and not any("offsets" in gap for gap in report.unverified)
    assert report.summary.largest_sizes == {"batch": 65_537, "n": 65_601}
    assert "largest sizes tried: batch=65537, n=65601" in str(report)


@pytest.mark.parametrize(
    ("defines", "says"),
    [
        ({"START": "int(blockIdx.x) * n"}, r"out-of-bounds.*<source>:4, past 2\^31 elements \(batch=\d{9} n=19\)"),
        ({"START": "blockIdx.x * n"}, r"past 2\^32 elements"),
        ({"FROM": "blockIdx.x * n"}, r"wrong or unwritten in its last element, past 2\^32 elements"),
        ({"GUARD": "(long long)blockIdx.x * n >= int(count * n)"}, r"wrong or unwritten.*past 2\^31 elements"),
    ],
    ids=["signed", "unsigned", "only in a read", "in a count"],
)
def test_an_offset_that_wraps(defines, says):
    report = on_the_gpu(doubling(**defines), [("batch", 19)])
    assert topics(report) == ["32-bit offset"]
    assert re.search(says.replace(" n=19", ""), report.limits[0]), report.limits


@pytest.mark.parametrize("index", ["int", "long long"])
def test_an_index_times_a_stride(index):
    source = """__global__ void gather(float* y, const float* table, const int* rows) {
      INDEX row = rows[blockIdx.x];
      y[blockIdx.x * 8ll + threadIdx.x] = table[row * 8 + threadIdx.x];
    }"""
    kernel = nh.Kernel.from_source(source, "gather", defines={"INDEX": index})

    def layer(table, rows):
        kernel(y := nh.empty((len(rows), 8), table.dtype), table, rows, grid=len(rows), block=8)
        return y

    report = on_the_gpu(layer, [("slots", 8), nh.Input((3,), "int32", 0, "slots")], batched=False)
    assert topics(report) == (["32-bit offset"] if index == "int" else [])


def test_a_launcher_may_copy_its_huge_input():
    layer = doubling(prepare=lambda x: x.copy(), START="int(blockIdx.x) * n")
    assert topics(on_the_gpu(layer, [("batch", 19)])) == ["32-bit offset"]


def test_a_launcher_that_walks_a_huge_input_is_stopped():
    report = on_the_gpu(doubling(prepare=lambda x: np.array(x, order="C")), [("batch", 19)])
    assert topics(report) == [] and any("walks the whole array" in gap for gap in report.unverified)


def test_a_wrap_at_a_size_in_dims_fails():
    options = {"inputs": [("batch", 64)], "dims": {"batch": [4, 2**25 + 8]}}
    result = on_the_gpu(doubling(START="int(blockIdx.x) * n"), **options)["gpu"]
    assert result.status == "failed" and "batch=33554440" in result.message
    assert on_the_gpu(doubling(), **options).ok
    with pytest.raises(nh.UsageError, match="too large"):
        nh.validate(np.tanh, **options)


def test_an_empty_batch_that_launches_no_blocks():
    layer, inputs = doubling(guards_empty=False), [("batch", 8)]
    report = nh.validate(layer, inputs, reference=lambda x: 2 * x)
    assert topics(report) == ["empty axis"] and "grid.x is 0" in report.limits[0]
    assert str(report).splitlines()[1] == f"limit: {report.limits[0]}"
    assert nh.Report(type(report.summary).from_json(report.summary.to_json())).limits == report.limits
    assert on_the_gpu(layer, inputs, dims={"batch": [0, 4]})["gpu"].status == "failed"


def test_strict_makes_a_limit_a_failure_that_reruns():
    result = on_the_gpu(doubling(guards_empty=False), [("batch", 8)], strict=True)["gpu"]
    assert result.status == "failed" and "checks=['gpu'], strict=True" in result.message


@pytest.mark.parametrize("faulty", [True, False])
def test_a_reduction_that_starts_from_the_first_element(faulty):
    source = """__global__ void total(float* y, const float* x, int n) {
      float sum = FAULTY ? x[size_t(blockIdx.x) * n] : 0;
      for (int j = FAULTY; j < n; j++) sum += x[size_t(blockIdx.x) * n + j];
      y[blockIdx.x] = sum;
    }"""
    kernel = nh.Kernel.from_source(source, "total", defines={"FAULTY": faulty})

    def layer(x):
        kernel(y := nh.empty(len(x), x.dtype), np.ascontiguousarray(x), x.shape[1], grid=len(x), block=1)
        return y

    report = on_the_gpu(layer, dims={"batch": [2]})
    assert topics(report) == ["empty axis"][:faulty] and ("n=0" in str(report.limits)) == faulty


def test_a_wrong_value_on_an_empty_axis():
    def product(x, nothing):
        return x.prod(-1) if x.shape[1] else np.full(len(x), nothing, x.dtype)

    for nothing, expected in ((0, ["empty axis"]), (1, [])):
        layer, inputs = (
            (lambda x, nothing=nothing: product(x, nothing)),
            [nh.Input(("batch", "n"), low=0.99, high=1.01)],
        )
        assert topics(nh.validate(layer, inputs, reference=lambda x: x.prod(-1), checks="reference")) == expected


def test_host_code_that_crashes_on_an_empty_axis():
    launch = doubling()

    def layer(x):
        if not x.shape[1]:
            os.kill(os.getpid(), signal.SIGFPE)
        return launch(x)

    report = on_the_gpu(layer, dims={"batch": [2]})
    assert topics(report) == ["empty axis"] and "SIGFPE" in report.limits[0]


@pytest.mark.parametrize("checks_shapes", [True, False])
def test_shapes_that_disagree(checks_shapes):
    kernel = nh.Kernel.from_source(
        "__global__ void add(float* y, const float* b) { y[threadIdx.x] += b[threadIdx.x]; }", "add"
    )

    def layer(a, b):
        assert a.shape == b.shape or not checks_shapes
        kernel(y := a.copy(), b.copy(), block=a.size)
        return y

    assert topics(on_the_gpu(layer, [(3, 5), (3, 5)])) == ([] if checks_shapes else ["shapes that disagree"])


@pytest.mark.parametrize("start", [-1, 0])
def test_nan_that_leaves_an_index_unset(start):
    source = """__global__ void top(float* y, const float* x) {
      int best = START; float most = -3e38f;
      for (int j = 0; j < 8; j++) if (x[j] > most) most = x[best = j];
      *y = x[best];
    }"""
    kernel = nh.Kernel.from_source(source, "top", defines={"START": start})

    def layer(x):
        kernel(y := nh.empty(1, x.dtype), x.copy(), block=1)
        return y

    assert topics(on_the_gpu(layer, [(8,)])) == (["NaN input"] if start else [])


@pytest.mark.parametrize("reference", [None, lambda x: x.max(-1)])
def test_a_nan_that_is_lost_from_some_positions(reference):
    def running_maximum(x):
        most = x[:, 0]
        for column in x.T[1:]:
            most = np.where(column > most, column, most)
        return most

    for layer, expected in ((running_maximum, ["NaN by position"]), (lambda x: x.max(-1), [])):
        assert topics(nh.validate(layer, [("batch", 8)], reference=reference)) == expected


def test_a_layer_may_treat_its_columns_differently():
    assert topics(nh.validate(lambda x: np.hstack([x[:, :4], np.fmax(x[:, 4:], 0) / 2]), [("batch", 8)])) == []


def sine(saved=lambda x: x, once=False, slope=None):
    def backward(ctx, grad):
        return grad * saved(ctx.saved_tensors[0]).cos()

    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)
        return x.sin()

    methods = {
        "forward": forward,
        "backward": torch.autograd.function.once_differentiable(backward) if once else backward,
    }
    if slope:
        methods["jvp"] = lambda ctx, tangent: tangent * slope(ctx.saved_tensors[0])
    return type("Sine", (torch.autograd.Function,), {name: staticmethod(f) for name, f in methods.items()}).apply


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (sine(), []),
        (sine(once=True), []),
        (sine(slope=torch.cos), []),
        (sine(torch.detach), ["second derivative"]),
        (sine(lambda x: x.detach() + 1.01 * (x - x.detach())), ["second derivative"]),
        (sine(slope=lambda x: 1.01 * x.cos()), ["forward mode"]),
    ],
    ids=["sound", "refused", "with a jvp", "lost", "slightly off", "a wrong jvp"],
)
def test_higher_derivatives(function, expected):
    assert topics(nh.validate(nh.from_torch(function), [("batch", 4)], checks="differential")) == expected


class Rotary(nn.Module):
    def __init__(self, guarded):
        super().__init__()
        self.guarded = guarded
        self.register_buffer("frequencies", torch.tensor([[1.0, 0.3, 0.1, 0.03]]))

    def forward(self, x):
        places = torch.arange(x.shape[1], dtype=x.dtype)[:, None]
        with torch.autocast("cpu", enabled=False) if self.guarded else torch.enable_grad():
            angles = places @ self.frequencies
        return x * angles.cos()


def test_autocast_coarsens_positions():
    for guarded in (True, False):
        report = nh.validate(Rotary(guarded), [("batch", "steps", 4)], checks="reference")
        assert topics(report) == ([] if guarded else ["autocast"])


def test_an_overflow_in_torchs_own_code_is_not_the_authors():
    class Loss(nn.Module):
        def forward(self, a, b):
            return nn.functional.mse_loss(a, b)

    report = nh.validate(Loss(), [(4, 19), (4, 19)], dtypes="float16", checks="reference")
    assert topics(report) == ["stock module"]


def test_a_models_limit_names_its_layer():
    class Sine(nn.Module):
        def forward(self, x):
            return sine(torch.detach)(x)

    model, inputs = nn.Sequential(nn.Linear(4, 4), Sine()), [torch.randn(3, 4)]
    report = nh.validate_model(model, inputs, checks="differential")
    assert topics(report) == ["second derivative"] and report.limits[0].endswith("(in 1)")
    assert nh.validate_model(model, inputs, checks="differential", strict=True)["differential"].part == "1"


@pytest.mark.parametrize(
    "function", [nn.functional.normalize, lambda x: nn.functional.cosine_similarity(x, x + x[:, :1])]
)
def test_nan_from_a_stock_function_is_a_limit_in_the_gradient_too(function):
    layer = nh.from_torch(lambda x: 2 * function(x))
    report = nh.validate(
        layer, [("batch", 16)], dtypes="float16", dims={"batch": [4]}, checks=["reference", "differential"]
    )
    assert set(topics(report)) == {"stock module"}


@pytest.mark.parametrize("refuses", [False, True])
def test_an_accident_on_a_long_axis(refuses):
    def layer(x):
        if refuses and x.shape[1] > 65_535:
            raise RuntimeError("too long")
        return 2 * x + np.zeros(min(x.shape[1], 65_535), x.dtype)

    report = nh.validate(layer, ROWS, reference=lambda x: 2 * x, checks="reference")
    assert topics(report) == ([] if refuses else ["long axis"])


def test_a_size_that_is_only_ever_zero():
    report = nh.validate(np.tanh, ROWS, dims={"n": [0]}, reference=np.tanh, checks="reference")
    assert "nothing could be compared" in report["reference"].message


def striding(index="size_t", count="size_t", grid=256, cut=lambda n: n, end="continue"):
    """A grid-stride loop. A second launch does what lies beyond the cut."""
    source = """__global__ void stride(float* y, const float* x, COUNT n) {
      for (INDEX i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += blockDim.x * gridDim.x) {
        y[i] = 2 * x[i];
        END;
      }
    }"""
    kernel = nh.Kernel.from_source(source, "stride", defines={"INDEX": index, "COUNT": count, "END": end})

    def layer(x):
        y, flat, first = nh.empty(x.size, x.dtype), np.ascontiguousarray(x).reshape(-1), cut(x.size)
        for part in (slice(first), slice(first, None)):
            if n := len(y[part]):
                kernel(y[part], flat[part], n, grid=min(grid, n // 256 + 1), block=256)
        return y.reshape(x.shape)

    return on_the_gpu(layer, [("batch", 32)])


@pytest.mark.parametrize(
    ("index", "count", "says"),
    [
        ("int", "long long", r"out-of-bounds .*<source>:3, past 2\^31 elements"),
        ("int", "size_t", r"never gets beyond element 2\^31 of y"),
        ("unsigned", "size_t", r"never gets beyond element 2\^32 of y"),
    ],
)
def test_a_grid_stride_loop_whose_index_wraps(index, count, says):
    report = striding(index, count)
    assert topics(report) == ["32-bit offset"] and re.search(says, report.limits[0]), report.limits


@pytest.mark.parametrize(
    "options",
    [{}, {"grid": 5 * 2**17}, {"grid": 2**14, "cut": lambda n: min(n, 2**31)}],
    ids=["plain", "a large grid, whose first block ends short of 2^32 by chance", "cut at 2^31 on purpose"],
)
def test_a_grid_stride_loop_with_a_wide_index(options):
    report = striding(**options)
    assert topics(report) == [] and any("doesn't reach the last element" in gap for gap in report.unverified)


def test_indices_that_a_sampled_launch_left_unwritten_are_no_wrap():
    loop = "for (size_t i = blockIdx.x * size_t(blockDim.x) + threadIdx.x; i < n; i += size_t(blockDim.x) * gridDim.x)"
    source = f"""__global__ void sign(int* which, const float* x, size_t n) {{ {loop} which[i] = x[i] > 0; }}
    __global__ void pick(float* y, const float* from, const int* which, size_t n) {{ {loop} y[i] = from[which[i]]; }}"""
    sign, pick = (nh.Kernel.from_source(source, name) for name in ("sign", "pick"))

    def layer(x):
        y, which, grid = nh.empty(x.shape, x.dtype), nh.empty(x.shape, np.int32), min(256, x.size // 256 + 1)
        sign(which, np.ascontiguousarray(x), x.size, grid=grid, block=256)
        pick(y, np.float32([1, 2]), which, x.size, grid=grid, block=256)
        return y

    assert topics(on_the_gpu(layer, [("batch", 32)])) == []


def test_a_grid_that_stops_growing_needs_a_loop():
    assert topics(striding(grid=5 * 2**17, end="break")) == ["32-bit offset"]


@pytest.mark.parametrize(("start", "expected"), [("int(blockIdx.x) * n", ["32-bit offset"]), (SOUND["START"], [])])
def test_an_offset_that_wraps_in_a_tensor_from_torch_empty(start, expected):
    kernel = nh.Kernel.from_source(ROW_BY_ROW, "rows", defines=SOUND | {"START": start})

    def layer(x):
        y = torch.empty(x.shape, dtype=x.dtype)
        if len(x):
            kernel(y, x.contiguous(), *x.shape, grid=len(x), block=32)
        return y

    report = on_the_gpu(nh.from_torch(layer), [nh.Input(("batch", 19), grad=False)])
    assert topics(report) == expected and not any("offsets" in gap for gap in report.unverified)
