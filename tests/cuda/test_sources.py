"""Files as people write them: with host code, ordinary includes and libraries."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import notebook_harness as nh
from notebook_harness.cuda import session
from notebook_harness.cuda.compile import cache
from notebook_harness.cuda.compile.device_code import DeviceCode

SOURCES = Path(__file__).with_name("sources")
X = np.random.default_rng(0).integers(-1000, 1000, 1024, np.int32)
ROWS = X.reshape(8, 128).astype(np.float32)

pytestmark = pytest.mark.filterwarnings("error::notebook_harness.cuda.faults.KernelWarning")


def test_a_whole_program_whose_kernels_share_variables():
    centre, report = (nh.Kernel(SOURCES / "program.cu", name) for name in ("ops::centre<float>", "ops::report"))
    assert centre.variable("gain").tolist() == [1, 0]
    centre.variable("gain")[:] = 2, 1
    centre.variable("rows_seen", np.uint32)[0] = 100
    y, count = nh.empty(ROWS.shape), nh.empty(1, np.uint32)
    centre(y, ROWS, 8, 128, grid=2, block=128)
    report(count, block=1)
    np.testing.assert_array_equal(y, 2 * (ROWS - ROWS.mean(1, keepdims=True)) + 1)
    assert count[0] == 108
    with pytest.raises(nh.KernelError, match=r"read of in.*\n  program\.cu:23 .*Packed<T> packed"):
        centre(y, ROWS[:7].copy(), 8, 128, grid=2, block=128)
    with pytest.raises(nh.UsageError, match="Did you mean 'gain'"):
        centre.variable("gains")


def test_a_pytorch_extension():
    x = np.array([[1, 2, 3], [4, 5, 6.5]], np.float16)
    y, sums = nh.empty(x.shape, x.dtype), np.zeros(3, np.float32)
    nh.Kernel(SOURCES / "extension.cu", "squares<at::Half>")(y, x, x.size, block=4)
    nh.Kernel(SOURCES / "extension.cu", "row_sums<float>")(sums, x.astype(np.float32).T, grid=3, block=32)
    np.testing.assert_array_equal(y, x * x + 1)
    assert sums.tolist() == [5, 7, 9.5]


@pytest.mark.parametrize("order", session.ORDERS)
def test_cub(order):
    sums, scanned, ordered, warp_scans = (nh.empty(shape, np.int32) for shape in (18, 1024, (2, 1024), (8, 12)))
    with session.using(order=order):
        nh.Kernel(SOURCES / "cub.cu", "primitives")(sums, scanned, ordered, warp_scans, X, 70, block=256)
    assert sums.tolist() == [X[:70].sum()] * 2 + X[:256].reshape(16, 16).sum(1).tolist()
    np.testing.assert_array_equal(scanned, X.cumsum() - X)
    np.testing.assert_array_equal(ordered, [np.sort(X)] * 2)
    np.testing.assert_array_equal(warp_scans, X[:256].reshape(8, 32)[:, :12].cumsum(1))


@pytest.mark.parametrize("order", session.ORDERS)
def test_cooperative_groups(order):
    out, count, x, t = np.zeros((8, 128), np.int32), np.zeros(1, np.int32), X[:128], np.arange(128)
    with session.using(order=order):
        nh.Kernel(SOURCES / "groups.cu", "groups")(out, count, x, block=128)
    expected = [
        x.reshape(4, 32).sum(1).repeat(32),
        x.reshape(16, 8).max(1).repeat(8),
        x.reshape(4, 32).cumsum(1).ravel(),
        x[t ^ 7],
        x[::-1],
        [x[(t // 32 == i // 32) & (t % 3 == i % 3)].sum() for i in t],
        x.reshape(2, 64).sum(1).repeat(64),
    ]
    np.testing.assert_array_equal(out[:7], expected)
    assert sorted(out[7, : count[0]]) == sorted(x[x % 2 == 1])


def test_crlf_a_bom_and_old_encodings_keep_the_line_numbers(tmp_path):
    folder = tmp_path / "größe mit Leerzeichen"
    (folder / "include").mkdir(parents=True)
    header = "// größe\n#define AT(i) \\\n  y[i]\nvoid host() {}\n__device__ void put(float* y) { AT(STEP) = 1; }\n"
    (folder / "include" / "put.cuh").write_bytes(header.replace("\n", "\r\n").encode("latin-1"))
    main = "// 行\n#include <put.cuh>\n__global__ void k(float* y) {\n  put(y);\n}\n"
    (folder / "k.cu").write_bytes(main.replace("\n", "\r\n").encode("utf-8-sig"))
    kernel = nh.Kernel(folder / "k.cu", "k", include=folder / "include", defines={"STEP": 4})
    with pytest.raises(nh.KernelError, match=r"put\.cuh:5 .*AT\(STEP\) = 1; }    \(called from k\.cu:4\)"):
        kernel(np.zeros(4, np.float32), block=1)
    (folder / "k.cu").write_text(main, encoding="utf-16")
    with pytest.raises(nh.UsageError, match="Save it as UTF-8"):
        kernel(None, block=1)


def test_a_header_included_through_a_macro_is_watched_too(tmp_path):
    (tmp_path / "k.cu").write_text("#include CONFIG\n__global__ void put(int* y) { *y = VALUE; }")
    kernel, y = nh.Kernel(tmp_path / "k.cu", "put", defines={"CONFIG": '"value.h"'}), np.zeros(1, np.int32)
    for value in (1, 25):
        (tmp_path / "value.h").write_text(f"#define VALUE {value}\n")
        kernel(y, block=1)
        assert y[0] == value


def test_nvccs_options_and_fast_math_which_flushes_subnormals():
    source = """#include <cmath>
    using namespace std;
    __global__ void k(float* y) { y[0] = y[0] * y[1]; y[1] = exp(y[1]) / std::sin(y[ONE]); }"""
    y = np.float32([1e-40, 2])
    nh.Kernel.from_source(source, "k", options="-O3 -arch=sm_90 -D ONE=1 --use_fast_math")(y, block=1)
    np.testing.assert_allclose(y, [0, np.exp(2) / np.sin(2)], rtol=1e-6)


@pytest.mark.parametrize(
    ("before", "message"),
    [
        ("int f() { return 1; }", r'compile:\n.*:1: f was left out as host code, .* no __device__\n.*"f" is undef'),
        ("__device__ int f() { return typo; }", r':1: error: identifier "typo" is undefined'),
        ("__device__ int f() { return 1; }\n__device__ int f(int = typo);", '"typo" is undefined'),
        ("struct f { flaot x; };", r'line 1 doesn\'t compile: identifier "flaot"'),
        ('static_assert(sizeof(int) == 2, "narrow");\n__device__ int f() { return 1; }', "narrow"),
        ('#include "config.h"', r"config\.h(.|\n)*include=\["),
        ("template <class> struct S {};\ntemplate <> struct S<int> { typo x; };\nusing f = int;", '"typo"'),
    ],
)
def test_a_mistake_that_bears_on_the_kernel_is_never_left_out(before, message):
    with pytest.raises(nh.CompileError, match=message):
        nh.Kernel.from_source(before + "\n__global__ void k(int* y) { *y = f(); }", "k").compile()


def test_the_cache_is_used_and_survives_damage(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTEBOOK_HARNESS_CACHE", str(tmp_path))
    source = nh.Kernel.from_source("__global__ void cached(int* y) { *y = 1; }", "cached").source
    first = source.compile().ptx
    (entry,) = tmp_path.glob("*/*")
    made = entry.stat().st_mtime_ns
    assert source.compile().ptx == first
    assert entry.stat().st_mtime_ns == made
    entry.write_bytes(entry.read_bytes()[:-9])
    assert source.compile().ptx == first
    shutil.rmtree(entry.parent)
    assert source.compile().ptx == first


def test_parallel_writers_of_one_entry_never_show_a_part(tmp_path, monkeypatch):
    monkeypatch.setenv("NOTEBOOK_HARNESS_CACHE", str(tmp_path))
    content = bytes(range(256)) * 4096
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda n: cache.remember(str(n // 8), lambda: content), range(64))) == {content}
    assert len(list(tmp_path.glob("*/*"))) == 8


@given(st.data())
def test_stripping_any_text_keeps_its_lines(data):
    text = (SOURCES / "common.h").read_text() + (SOURCES / "program.cu").read_text(encoding="utf-8")
    for _ in range(data.draw(st.integers(1, 6))):
        start = data.draw(st.integers(0, len(text)))
        text = (
            text[:start]
            + data.draw(st.text("{}()<>;\"'#/*\n", max_size=3))
            + text[start + data.draw(st.integers(0, 60)) :]
        )
    code = DeviceCode({"a.cu": text}, [], "centre")
    code.drop_failures("\n".join(f"a.cu({line}): error: wrong" for line in range(1, 100, 7)))
    (stripped,) = code.texts().values()
    assert all(kept in (original, " ") for kept, original in zip(stripped, text, strict=True))
    assert stripped.count("\n") == text.count("\n")
