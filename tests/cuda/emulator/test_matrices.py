"""Tensor-core instructions against NumPy. The layouts here are the ISA's own formulas, shape by shape."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import session
from tests.cuda.emulator.harness import launch

DTYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "f64": np.float64,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    **{"s8": np.int8, "u8": np.uint8, "s4": np.int8, "u4": np.uint8, "s32": np.int32},
}
#: By shape and bits: the row and column of element i of A, and then of B, in thread t of group g.
FACTORS = {
    ("m8n8k4", 64): (lambda g, t, i: (g, t), lambda g, t, i: (t, g)),
    ("m8n8k16", 8): (lambda g, t, i: (g, 4 * t + i), lambda g, t, i: (4 * t + i, g)),
    ("m8n8k32", 4): (lambda g, t, i: (g, 8 * t + i), lambda g, t, i: (8 * t + i, g)),
    ("m16n8k4", 32): (lambda g, t, i: (g + 8 * i, t), lambda g, t, i: (t, g)),
    ("m16n8k8", 32): (lambda g, t, i: (g + 8 * (i in (1, 3)), t + 4 * (i >= 2)), lambda g, t, i: (t + 4 * i, g)),
    ("m16n8k8", 16): (lambda g, t, i: (g + 8 * (i >= 2), 2 * t + (i & 1)), lambda g, t, i: (2 * t + i, g)),
    ("m16n8k16", 16): (
        lambda g, t, i: (g + 8 * (i in (2, 3, 6, 7)), 2 * t + (i & 1) + 8 * (i >= 4)),
        lambda g, t, i: (2 * t + (i & 1) + 8 * (i >= 2), g),
    ),
    ("m16n8k16", 8): (lambda g, t, i: (g + 8 * (i >= 4), 4 * t + (i & 3)), lambda g, t, i: (4 * t + i, g)),
    ("m16n8k32", 4): (lambda g, t, i: (g + 8 * (i >= 8), 8 * t + (i & 7)), lambda g, t, i: (8 * t + i, g)),
    ("m16n8k32", 8): (
        lambda g, t, i: (g + 8 * (4 <= i < 8 or i >= 12), 4 * t + (i & 3) + 16 * (i >= 8)),
        lambda g, t, i: (4 * t + (i & 3) + 16 * (i >= 4), g),
    ),
    ("m16n8k64", 4): (
        lambda g, t, i: (g + 8 * (8 <= i < 16 or i >= 24), 8 * t + (i & 7) + 32 * (i >= 16)),
        lambda g, t, i: (8 * t + (i & 7) + 32 * (i >= 8), g),
    ),
}
PRODUCTS = [
    *((shape, "f16", "f16", sums) for shape in ("m16n8k8", "m16n8k16") for sums in ("f16", "f32")),
    *((shape, "bf16", "bf16", "f32") for shape in ("m16n8k8", "m16n8k16")),
    *((shape, "tf32", "tf32", "f32") for shape in ("m16n8k4", "m16n8k8")),
    ("m8n8k4", "f64", "f64", "f64"),
    *(("m16n8k32", "e4m3", "e5m2", "f32"), ("m16n8k32", "e5m2", "e4m3", "f16"), ("m16n8k16", "e4m3", "e4m3", "f32")),
    *((shape, "s8", "u8", "s32") for shape in ("m8n8k16", "m16n8k16", "m16n8k32")),
    *((shape, "u4", "s4", "s32") for shape in ("m8n8k32", "m16n8k32", "m16n8k64")),
]


def bits(type_):
    return 4 if type_ in ("s4", "u4") else 8 * np.dtype(DTYPES[type_]).itemsize


def sizes(shape):
    return map(int, shape[1:].replace("n", "k").split("k"))


def drawn(type_, *shape):
    """Floats are multiples of a quarter, so that every sum is exact in any order."""
    rng = np.random.default_rng([*shape, *type_.encode()])
    if type_[0] not in "su":
        return (rng.integers(-7, 8, shape) / 4).astype(DTYPES[type_])
    low = -(2 ** min(bits(type_) - 1, 20)) if type_[0] == "s" else 0
    return rng.integers(low, low + 2 ** min(bits(type_), 21), shape).astype(DTYPES[type_])


def as_bytes(array, type_):
    array = np.ascontiguousarray(array).view(np.uint8)
    return array[..., ::2] & 15 | array[..., 1::2] << 4 if bits(type_) == 4 else array


def in_lanes(matrix, place):
    return np.array([[matrix[place(lane // 4, lane % 4, i)] for i in range(matrix.size // 32)] for lane in range(32)])


def sums_place(g, t, i):
    return g + 8 * (i >= 2), 2 * t + (i & 1)


def mma(mnemonic, operands, result):
    """Each operand has a row of bytes for each lane, and so has the result, which is like `result`."""
    word, arrays = 8 if "f64" in mnemonic else 4, [np.zeros_like(result).view(np.uint8), *operands]
    groups, moves = [], []
    for n, array in enumerate(arrays):
        names = [f"%r{10 * n + i}" for i in range(array.shape[1] // word)]
        groups.append(f"{{{', '.join(names)}}}")
        code = f"ld.param.u64 %at, [p{n}]; mad.wide.u32 %at, %laneid, {array.shape[1]}, %at;"
        for i, name in enumerate(names):
            place = f"[%at+{word * i}]"
            code += f"ld.global.b{8 * word} {name}, {place};" if n else f"st.global.b{8 * word} {place}, {name};"
        moves.append(code)
    ptx = f""".entry k(.param .u64 p0, .param .u64 p1, .param .u64 p2, .param .u64 p3) {{
      .reg .b64 %at; .reg .b{8 * word} %r<40>; {" ".join(moves[1:])} {mnemonic} {", ".join(groups)}; {moves[0]} }}"""
    launch(ptx, "k", *arrays, block=32)
    return arrays[0].view(result.dtype)


def multiplied(shape, types, a, b, c, flags=""):
    left, right, sums = types
    places = (*FACTORS[shape, bits(left)], sums_place)
    operands = [as_bytes(in_lanes(*each[:2]), each[2]) for each in zip((a, b, c), places, types, strict=True)]
    mnemonic = f"mma.sync.aligned.{shape}.row.col{flags}.{sums}.{left}.{right}.{sums}"
    return mma(mnemonic, operands, in_lanes(c, sums_place))


@pytest.mark.parametrize(("shape", "left", "right", "sums"), PRODUCTS)
def test_mma(shape, left, right, sums):
    m, n, k = sizes(shape)
    a, b, c = drawn(left, m, k), drawn(right, k, n), drawn(sums, m, n)
    expected = a.astype(float) @ b.astype(float) + c
    np.testing.assert_array_equal(multiplied(shape, (left, right, sums), a, b, c), in_lanes(expected, sums_place))


@pytest.mark.parametrize(("layouts", "sums"), [("row.col", "f32"), ("col.row", "f16"), ("row.row", "f32")])
def test_four_small_products_at_once(layouts, sums):
    a, b, c = drawn("f16", 4, 8, 4), drawn("f16", 4, 4, 8), drawn(sums, 4, 8, 8)

    def lanes(matrices, count, place):
        return np.array([[matrices[n // 4 % 4][place(n, i, 4 * (n >= 16))] for i in range(count)] for n in range(32)])

    by_a = {"row": lambda n, i, high: (n % 4 + high, i), "col": lambda n, i, high: (i + high, n % 4)}[layouts[:3]]
    by_b = {"row": lambda n, i, high: (n % 4, i + high), "col": lambda n, i, high: (i, n % 4 + high)}[layouts[4:]]
    by_c = {
        "f16": lambda n, i, high: (n % 4 + high, i),
        "f32": lambda n, i, high: ((n & 1) + (i & 2) + high, (i & 4) + (n & 2) + (i & 1)),
    }[sums]
    operands = [lanes(a, 4, by_a), lanes(b, 4, by_b), lanes(c, 8, by_c)]
    got = mma(
        f"mma.sync.aligned.m8n8k4.{layouts}.{sums}.f16.f16.{sums}", [x.view(np.uint8) for x in operands], operands[2]
    )
    np.testing.assert_array_equal(got, lanes(a.astype(float) @ b + c, 8, by_c))


def one_sum(shape, types, a, b, c, flags=""):
    """With the same value throughout each matrix."""
    m, n, k = sizes(shape)
    shapes = ((m, k), (k, n), (m, n))
    matrices = (np.full(size, value, DTYPES[t]) for size, value, t in zip(shapes, (a, b, c), types, strict=True))
    return multiplied(shape, types, *matrices, flags)[0, 0]


def test_what_a_product_rounds_and_saturates():
    assert one_sum("m16n8k4", ("tf32", "tf32", "f32"), 1 + 2**-10 + 2**-11 + 2**-12, 1, 0) == 4 + 2**-8
    assert one_sum("m16n8k8", ("f16", "f16", "f16"), 2**-4, 1, 2048) == 2048
    assert one_sum("m16n8k8", ("f16", "f16", "f16"), 256, 256, 0) == np.inf
    assert one_sum("m16n8k8", ("f16", "f16", "f32"), 256, 256, 0.5) == 2**19 + 0.5
    assert one_sum("m16n8k32", ("e4m3", "e5m2", "f32"), 2**-9, -57344, 0) == -57344 / 16
    assert np.isnan(one_sum("m16n8k32", ("e4m3", "e4m3", "f32"), np.nan, 0, 0))
    assert one_sum("m8n8k16", ("s8", "s8", "s32"), 1, 1, 2**31 - 1) == 15 - 2**31
    assert one_sum("m8n8k16", ("s8", "s8", "s32"), 1, 1, 2**31 - 1, ".satfinite") == 2**31 - 1


@pytest.mark.parametrize(
    "mnemonic",
    ["m16n8k16.col.row.f32.f16.f16.f32", "m16n8k4.row.col.f64.f64.f64.f64", "m16n8k16.row.col.f16.bf16.bf16.f16"],
)
def test_a_product_that_no_such_gpu_has_is_refused(mnemonic):
    operand = np.zeros((32, 16), np.uint8)
    with pytest.raises(nh.IncompleteError, match=mnemonic):
        mma(f"mma.sync.aligned.{mnemonic}", [operand] * 3, operand)


@pytest.mark.parametrize(("count", "transposed"), list(itertools.product((1, 2, 4), (False, True))))
def test_ldmatrix_and_movmatrix(count, transposed):
    names = ", ".join(f"%{i}" for i in range(count))
    modifiers = f"x{count}.trans" if transposed else f"x{count}"
    source = f"""__global__ void k(unsigned (*y)[5], const uint4* x) {{
      __shared__ uint4 rows[32]; int t = threadIdx.x; rows[t] = x[t]; __syncwarp();
      unsigned row = t < {8 * count} ? __cvta_generic_to_shared(rows + (5 * t) % 32) : 1;
      asm volatile("ldmatrix.sync.aligned.m8n8.{modifiers}.shared.b16 {{{names}}}, [%{count}];"
                   : {", ".join(f'"=r"(y[t][{i}])' for i in range(count))} : "r"(row) : "memory");
      asm("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(y[t][4]) : "r"(y[t][0])); }}"""
    x, y = np.arange(256, dtype=np.uint16).reshape(32, 8), np.zeros((32, 5, 2), np.uint16)
    nh.Kernel.from_source(source, "k")(y, x, block=32)
    matrices = x[5 * np.arange(32) % 32].reshape(4, 8, 8)[:count]
    matrices = matrices.mT if transposed else matrices
    np.testing.assert_array_equal(y.transpose(1, 0, 2).reshape(5, 8, 8)[[*range(count), 4]], [*matrices, matrices[0].T])


WMMA = """#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;
using namespace experimental::precision;
using precision::tf32;
template <int M, int N, int K, class Factor, class Sum, class LayoutA, class LayoutB, layout_t LAYOUT>
__global__ void k(void* d, const void* a, const void* b, const void* c, int per_a, int per_b, int per_c) {
  fragment<matrix_a, M, N, K, Factor, LayoutA> left;
  fragment<matrix_b, M, N, K, Factor, LayoutB> right;
  fragment<accumulator, M, N, K, Sum> sums;
  using Stored = typename decltype(left)::storage_element_type;
  load_matrix_sync(left, (const Stored*)a, per_a);
  load_matrix_sync(right, (const Stored*)b, per_b);
  load_matrix_sync(sums, (const Sum*)c, per_c, LAYOUT);
  mma_sync(sums, left, right, sums);
  for (int i = 0; i < sums.num_elements; ++i) sums.x[i] += sums.x[i];
  store_matrix_sync((Sum*)d, sums, per_c, LAYOUT);
}"""
IN_CUDA = {"f16": "__half", "bf16": "__nv_bfloat16", "f32": "float", "f64": "double", "s8": "signed char", "s32": "int"}


@pytest.mark.parametrize(
    ("shape", "factor", "sums", "layouts"),
    [
        ("m16n16k16", "f16", "f32", "row col row"),
        ("m16n16k16", "f16", "f16", "col row col"),
        ("m32n8k16", "f16", "f16", "row row row"),
        ("m8n32k16", "f16", "f32", "col col col"),
        ("m8n32k16", "bf16", "f32", "row row row"),
        ("m16n16k8", "tf32", "f32", "col row row"),
        ("m8n8k4", "f64", "f64", "row col col"),
        ("m32n8k16", "s8", "s32", "col row row"),
        ("m8n8k32", "s4", "s32", "row col row"),
    ],
)
def test_wmma(shape, factor, sums, layouts):
    m, n, k = sizes(shape)
    a, b, c = drawn(factor, m, k), drawn(factor, k, n), drawn(sums, m, n)
    layouts, stride = layouts.split(), 64

    def stored(matrix, layout, type_):
        lines = matrix if layout == "row" else matrix.T
        return as_bytes(np.pad(lines, ((0, 0), (0, stride - lines.shape[1]))), type_)

    types = [IN_CUDA.get(factor, factor), IN_CUDA[sums], *(f"{layout}_major" for layout in layouts[:2])]
    kernel = nh.Kernel.from_source(WMMA, f"k<{m}, {n}, {k}, {', '.join(types)}, mem_{layouts[2]}_major>")
    given = list(map(stored, (a, b, c), layouts, (factor, factor, sums)))
    kernel(d := np.zeros_like(given[2]), *given, stride, stride, stride, block=32)
    expected = (2 * (a.astype(float) @ b.astype(float) + c)).astype(c.dtype)
    np.testing.assert_array_equal(d.view(c.dtype), stored(expected, layouts[2], sums).view(c.dtype))


def test_a_tf32_product_is_named_and_can_be_made_exact_and_counts_its_flops():
    kernel = nh.Kernel.from_source(WMMA, "k<16, 16, 8, tf32, float, row_major, col_major, mem_row_major>")
    a, c, d = np.full((16, 8), 1 + 2**-12, np.float32), np.zeros((16, 16), np.float32), nh.empty((16, 16))
    with session.using(log=[]) as now:
        assert kernel.count(d, a, a, c, 8, 8, 16, block=32).flops == 2 * 16 * 16 * 8 + 256
    assert d[0, 0] == 16 and "tf32.tf32.f32 at <source>:15 may have" in str(*now.log[0].approximations)
    with session.using(exact=True):
        kernel(d, a, a, c, 8, 8, 16, block=32)
    assert d[0, 0] == np.float32(16 * (1 + 2**-12) ** 2)
