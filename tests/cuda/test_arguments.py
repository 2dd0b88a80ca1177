import numpy as np
import pytest
import torch

import notebook_harness as nh
from tests.cuda.test_kernel import SCALE, scale


def test_a_tensor_view_keeps_its_storage_offset_and_may_require_grad():
    y, x = torch.zeros(6), torch.arange(10.0, requires_grad=True)
    scale(y[2:], x[3::2], torch.tensor(2.0), 3, block=4)
    assert y.tolist() == [0, 0, 6, 8, 10, 0]
    with pytest.raises(nh.KernelError, match="out-of-bounds write of y"):
        scale(y[4:], x, 1, 3, block=4)


def test_bfloat16_tensors():
    kernel = nh.Kernel.from_source("#include <cuda_bf16.h>\n" + SCALE, "scale<__nv_bfloat16>")
    y = torch.zeros(3, dtype=torch.bfloat16)
    kernel(y, torch.tensor([1, 2.5, -3], dtype=torch.bfloat16), 2, 3, block=3)
    assert y.tolist() == [2, 5, -6]
    with pytest.raises(nh.UsageError, match=r"must be a bfloat16 array, but got float16\. Convert it with \.to"):
        kernel(y, y.half(), 2, 3, block=3)


def test_a_tensor_on_another_device_is_copied_in_and_out():
    class Remote:
        """What a launch sees of a tensor on a GPU: its address is of no use on the host."""

        is_cpu = False

        def __init__(self, tensor):
            self.tensor = tensor

        def __getattr__(self, name):
            return getattr(self.tensor, name)

        def untyped_storage(self):
            storage = self.tensor.untyped_storage()
            methods = {"data_ptr": lambda: 256, "cpu": storage.clone, "copy_": storage.copy_}
            return type("Storage", (), methods)

    base = torch.arange(6.0)
    scale(Remote(base[3:]), Remote(base), 10, 3, block=3)
    assert base.tolist() == [0, 1, 2, 0, 10, 20]


@pytest.mark.gpu
def test_a_tensor_on_a_gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA build of torch")
    base = torch.arange(6.0, device="cuda")
    scale(base[3:], base, 10, 3, block=3)
    assert base.tolist() == [0, 1, 2, 0, 10, 20]


def test_a_struct_may_hold_pointers():
    source = """struct Span { int n; float* data; char step; };
    __global__ void k(Span s) { if (threadIdx.x < s.n) s.data[threadIdx.x * s.step] = 7; }"""
    kernel, y = nh.Kernel.from_source(source, "k"), np.zeros(4, np.float32)
    kernel((np.int32(2), y, np.int8(2)), block=4)
    assert y.tolist() == [7, 0, 7, 0]
    with pytest.raises(nh.KernelError, match=r"out-of-bounds write of s\.data"):
        kernel((np.int32(3), y, np.int8(2)), block=4)


STRUCTS = """#include <cuda_fp16.h>
struct Base { double* out; int n; };
struct Span { const __half* data; short length; };
enum class Mode : char { off, on };
template <class T> struct All : Base {
  int a, b;
  Span spans[2];
  T scale;
  union { int whole; float part; };
  unsigned low : 3; int high : 5;
  Mode mode; bool flag; __half bias; float2 pair; int table[2][2]; void* spare;
};
template <class T> __global__ void k(char first, All<T> p) {
  double all[] = {1. * first, 1. * p.n, 1. * p.b, p.spans[1].data[p.spans[1].length - 1], p.scale, p.part, 1. * p.low,
                  1. * p.high, 1. * int(p.mode), 1. * p.flag, p.bias, p.pair.y, 1. * p.table[1][0]};
  for (int i = 0; i < 13; ++i) p.out[i] = all[i];
}"""
HALVES = np.array([5, 6], np.float16)
FIELDS = {
    **{"n": 2, "a": 0, "b": 3, "spans": [(None, 0), {"data": HALVES, "length": 2}], "scale": 0.1, "part": 1.5},
    **{
        "low": 7,
        "high": -9,
        "mode": 1,
        "flag": True,
        "bias": 0.25,
        "pair": (0, 8),
        "table": np.array([[0, 0], [9, 0]]),
    },
}
SEEN = [1, 2, 3, 6, 0.1, 1.5, 7, -9, 1, 1, 0.25, 8, 9]


def launch_with(fields):
    nh.Kernel.from_source(STRUCTS, "k<double>")(1, fields, block=1)


def test_a_struct_by_its_fields_names():
    launch_with({"out": (y := np.zeros(13)), **FIELDS})
    assert y.tolist() == SEEN


def test_a_tuple_has_the_compilers_offsets_whether_it_nests_or_not():
    whole, rest = np.float32(1.5).view(np.int32), (7, -9, 1, True, 0.25)
    nested = (2, 0, 3, ((None, 0), (HALVES, 2)), 0.1, whole, *rest, (0, 8), ((0, 0), (9, 0)), None)
    for fields in (nested, (2, 0, 3, None, 0, HALVES, np.int16(2), 0.1, whole, *rest, 0, 8, 0, 0, 9, 0, None)):
        launch_with(((y := np.zeros(13)), *fields))
        assert y.tolist() == SEEN
    with pytest.raises(nh.UsageError, match=r"has no value for p\.spare"):
        launch_with((y, *nested[:-1]))
    with pytest.raises(nh.UsageError, match=r"has 16 values for p, which takes 15 \(out, n, a, b, spans,"):
        launch_with((y, *nested, 1))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"scal": 1}, nh.UsageError, "unknown field of p: 'scal'. Did you mean 'scale'"),
        ({"n": 1.5}, nh.UsageError, "p.n that must be an integer"),
        ({"low": 8}, nh.UsageError, "p.low that has 3 bits"),
        ({"out": np.zeros(13, "f4")}, nh.UsageError, "p.out that must be a float64 array"),
        ({"spans": [{}, {"data": HALVES}]}, nh.UsageError, r"lacks p.spans\[1\].length, which the kernel reads"),
        ({"spans": [{}, (HALVES, 3)]}, nh.KernelError, r"out-of-bounds read of p.spans\[1\].data"),
    ],
)
def test_a_mistake_in_a_struct_names_the_field(change, error, message):
    with pytest.raises(error, match=message):
        launch_with({"out": np.zeros(13), **FIELDS, **change})


def test_fields_that_are_empty_or_never_used_need_no_value():
    source = """struct Tag {};
    struct P : Tag { int* out; Tag tag; int4 sizes; };
    __global__ void k(P p) { *p.out = p.sizes.y + p.sizes.w; }"""
    for sizes in ({"y": 1, "w": 2}, (0, 1, 0, 2)):
        nh.Kernel.from_source(source, "k")((y := np.zeros(1, np.int32), sizes), block=1)
        assert y[0] == 3


def test_a_constant_is_read_from_the_source(tmp_path):
    (tmp_path / "k.cu").write_text(f"{STRUCTS}\nconstexpr int TILE = 2 * WIDTH;\nconstexpr float THIRD = 1.f / 3;")
    kernel = nh.Kernel(tmp_path / "k.cu", "k<float>", defines={"WIDTH": 8})
    assert [kernel.constant(e) for e in ("TILE", "THIRD", "sizeof(Span)", "1ull << 63")] == [
        16,
        np.float32(1 / 3),
        16,
        2**63,
    ]
    with pytest.raises(nh.CompileError, match='"TILES" is undefined'):
        kernel.constant("TILES")
    assert kernel.constant("Mode::on") == 1


@pytest.mark.parametrize("expression", ["shift", "count + 1", "blockDim.x"])
def test_a_variable_is_no_constant(expression):
    source = "__constant__ float shift; __device__ int count; __global__ void k(float* y) { *y = shift + count; }"
    with pytest.raises(nh.UsageError, match="is not a constant"):
        nh.Kernel.from_source(source, "k").constant(expression)


PTX = """// No line information.
.version 8.0
.target sm_86
.address_size 64
.visible .entry fill(.param .u64 .ptr .global .align 1 y, .param .b32 value, .param .u64 n)
.reqntid 4
{
  .reg .b64 %y, %n; .reg .b32 %value;
  ld.param.u64 %y, [y]; ld.param.b32 %value, [value]; ld.param.u64 %n, [n];
  mad.wide.u32 %y, %tid.x, 4, %y; add.u64 %y, %y, %n;
  st.global.b32 [%y], %value;
  ret;
}"""


def test_ready_made_ptx_takes_its_types_from_the_arguments(tmp_path):
    (tmp_path / "k.ptx").write_text(PTX)
    kernel, y = nh.Kernel(tmp_path / "k.ptx", "fill"), np.zeros(5, np.float32)
    kernel(y[1:], 2.5, -4, block=4)
    assert y.tolist() == [2.5] * 4 + [0]
    with pytest.raises(nh.KernelError, match=r"write of argument0 in fill\n  k.ptx:11  thread 3 .* st.global.b32"):
        kernel(y, 1, 8, block=4)
    with pytest.raises(nh.KernelError, match=r"compiled for a block of \(4, 1, 1\)"):
        kernel(y, 1, 0, block=2)
    with pytest.raises(nh.KernelError, match=r"the limit is 101376 \(compute capability 8.6\)"):
        kernel(y, 1, 0, block=4, shared=100 * 1024)
    with pytest.raises(nh.UsageError, match=r"argument 2 .* must be an integer"):
        kernel(y, 1, 0.5, block=4)
    with pytest.raises(nh.UsageError, match="Did you mean 'fill'"):
        nh.Kernel(tmp_path / "k.ptx", "fil").compile()


@pytest.mark.parametrize("parameter", [".u7 n", ".align 0 .b8 n[4]", ".pred n"])
def test_a_malformed_parameter_in_ptx_is_refused(parameter):
    with pytest.raises(nh.UsageError, match="no valid type or alignment"):
        nh.Kernel.from_source(f".version 8.0\n.entry k(.param .u64 y, .param {parameter}) {{ ret; }}", "k").compile()


def test_a_compilers_ptx_is_found_by_its_cpp_name_and_quotes_its_source(tmp_path):
    (tmp_path / "k.cu").write_text(
        """struct Span { float* data; int n; };
        namespace ops { __global__ void put(Span s, float v) { s.data[s.n] = v; } }
        __global__ void twice(int*) {} __global__ void twice(float*) {}"""
    )
    ptx, y = nh.Kernel(tmp_path / "k.cu", "ops::put").compile().ptx, np.zeros(2, np.float32)
    nh.Kernel.from_source(ptx, "put")((y, np.int32(1)), 3, block=1)
    assert y.tolist() == [0, 3]
    with pytest.raises(nh.KernelError, match=r"k.cu:2 .* s.data\[s.n\] = v"):
        nh.Kernel.from_source(ptx, "ops::put")((y, np.int32(2)), 3, block=1)
    with pytest.raises(nh.UsageError, match="PTX doesn't name a struct's fields"):
        nh.Kernel.from_source(ptx, "put")({"data": y}, 3, block=1)
    with pytest.raises(nh.UsageError, match=r"several kernels .* _Z5twicePi, _Z5twicePf"):
        nh.Kernel.from_source(ptx, "twice").compile()
