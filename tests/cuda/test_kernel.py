import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda.compile import nvrtc, source

SCALE = """template <typename T>
__global__ void scale(T* y, const T* __restrict__ x, T factor, unsigned n) {
  if (threadIdx.x < n) y[threadIdx.x] = x ? factor * x[threadIdx.x] : factor;
}"""
scale = nh.Kernel.from_source(SCALE, "scale<float>")


def floats(count):
    return np.arange(count, dtype=np.float32)


def test_scalars_follow_the_signature_and_none_is_null():
    y = floats(4)
    scale(y, floats(4), 3, np.int64(4), block=32)
    assert y.tolist() == [0, 3, 6, 9]
    scale(y, None, 0.5, 2, block=32)
    assert y.tolist() == [0.5, 0.5, 6, 9]


def test_a_view_reaches_the_kernel_as_it_lies_in_memory():
    y = floats(3)
    scale(y, floats(10)[2::2], 1, 3, block=3)
    assert y.tolist() == [2, 3, 4]


def test_arguments_that_share_memory_share_it_in_the_kernel():
    base = floats(8)
    source_text = "__global__ void alias(float* a, volatile float* b) { a[2] = 50; __threadfence(); b[1] = b[0]; }"
    nh.Kernel.from_source(source_text, "alias")(base, base[2:], block=1)
    assert base[3] == 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            (floats(4),),
            r"scale<float>\(float32\* y, float32\* x, float32 factor, uint32 n\) takes 4 arguments, but got 1",
        ),
        ((floats(4), np.ones(4), 1, 4), r"argument 1 \(x\).* must be a float32 array, but got float64"),
        ((floats(4), [1.0], 1, 4), "must be an array"),
        ((floats(4), None, floats(2), 4), "must be a number"),
        ((floats(4), None, 1, 4.0), "must be an integer"),
        ((floats(4), None, 1, -1), r"must lie in \[0, 4294967295\]"),
    ],
)
def test_wrong_arguments_are_refused_before_the_launch(arguments, message):
    with pytest.raises(nh.UsageError, match=message):
        scale(*arguments, block=4)


@pytest.mark.parametrize(
    "launch", [{"block": 1025}, {"block": (1, 1, 65)}, {"grid": 0}, {"grid": (1, 65536)}, {"shared": 200_000}]
)
def test_a_gpus_limits_hold(launch):
    with pytest.raises(nh.KernelError, match=r"a GPU would refuse(.|\n)*<source>:2"):
        scale(floats(4), None, 1, 4, **{"block": 4, **launch})


def test_a_compile_error_gives_its_line():
    with pytest.raises(nh.CompileError, match=r"<source>:3: error: identifier \"factr\" is undefined"):
        nh.Kernel.from_source(SCALE.replace("? factor", "? factr"), "scale<float>")(block=1)


def test_a_wrong_name_gives_the_nearest(tmp_path):
    with pytest.raises(nh.UsageError, match="Did you mean 'scale'"):
        nh.Kernel.from_source(SCALE, "scael<float>")(block=1)
    with pytest.raises(nh.CompileError, match="template arguments"):
        nh.Kernel.from_source(SCALE, "scale")(block=1)
    with pytest.raises(nh.UsageError, match="there is no file"):
        nh.Kernel(tmp_path / "missing.cu", "scale")


def test_an_edited_header_is_compiled_again(tmp_path):
    (tmp_path / "k.cu").write_text('#include "value.h"\n__global__ void put(float* y) { *y = VALUE * TIMES; }')
    kernel, y = nh.Kernel(tmp_path / "k.cu", "put", defines={"TIMES": 2}), floats(1)
    for value in (1, 25):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        kernel(y, block=1)
        assert y[0] == 2 * value


def test_without_a_compiler_a_cuda_layer_is_incomplete(monkeypatch):
    monkeypatch.setattr(source.nvrtc, "fingerprint", lambda: nvrtc._wheel("a-wheel-that-does-not-exist"))
    kernel = nh.Kernel.from_source("__global__ void never_compiled(float*) {}", "never_compiled")
    report = nh.validate(lambda x: kernel(x, block=1) or x, [("batch",)])
    assert report["gpu"].status == report["reference"].status == "incomplete"
    assert "can't be compiled here" in report["gpu"].message
