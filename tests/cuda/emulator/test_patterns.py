"""Kernels that look doubtful and are right, and what a launch reports besides faults."""

import warnings

import numpy as np
import pytest
import scipy.special

import notebook_harness as nh
from notebook_harness.cuda import session
from notebook_harness.cuda.faults import KernelWarning
from tests.cuda.emulator.test_execution import LANES, run

pytestmark = pytest.mark.filterwarnings("error::notebook_harness.cuda.faults.KernelWarning")

RIGHT = {
    "a maximum by compare-and-swap, which starts with a plain read": (
        """int old = y[0], assumed;
        do { assumed = old; old = atomicCAS(y, assumed, max(assumed, x[t])); } while (assumed != old);""",
        [63],
    ),
    "a look before an atomic": ("if (x[t] > y[0]) atomicMax(y, x[t]);", [63]),
    "a flag in shared memory": (
        """__shared__ volatile int ready; __shared__ int data;
        if (t == 0) ready = 0;
        __syncthreads();
        if (t == 40) { data = 7; __threadfence_block(); ready = 1; }
        if (t == 3) { while (!ready) __nanosleep(10); __threadfence_block(); atomicAdd(y, data); }""",
        [28],
    ),
    "every thread fences, and one takes the ticket": (
        """__shared__ bool last;
        if (t < 8) y[8 + 8 * blockIdx.x + t] = t;
        __threadfence(); __syncthreads();
        if (t == 0) last = atomicInc((unsigned*)y + 1, 99) == 3;
        __syncthreads();
        if (last) __threadfence();
        if (last && t < 32) atomicAdd(y, y[8 + t]);
        if (last && t == 5) y[1] = 0;""",
        [4 * 28, 0],
    ),
    "a barrier for the whole grid, used twice": (
        """for (int round = 1; round <= 2; ++round) {
          if (t == 9) y[8 * round + blockIdx.x] = round == 1 ? blockIdx.x : 10 * y[8 + (blockIdx.x + 1) % 4];
          __syncthreads();
          if (t == 0) { __threadfence(); atomicAdd(y + 1, 1); while (*(volatile int*)(y + 1) < 4 * round) {} }
          __threadfence();
          __syncthreads();
        }
        if (t == 33) atomicAdd(y, y[16 + 3 - blockIdx.x]);""",
        [60, 8],
    ),
    "release and acquire": (
        """int seen = 0;
        if (t || blockIdx.x > 1) return;
        if (blockIdx.x) { y[2] = 5; asm volatile("st.release.gpu.s32 [%0], 1;" ::"l"(y + 1) : "memory"); return; }
        while (!seen) asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(seen) : "l"(y + 1) : "memory");
        y[0] = y[2];""",
        [5, 1],
    ),
    "a queue of work": ("for (int i; (i = atomicAdd(y + 1, 1)) < 1000;) atomicAdd(y, i);", [499500]),
    "order through a third lane": (
        """__shared__ int s;
        if (t == 0) s = 9;
        if (t < 2) __syncwarp(3);
        if (t == 1 || t == 2) __syncwarp(6);
        if (t == 2) atomicAdd(y, s);""",
        [36],
    ),
    "a struct with padding, copied whole": (
        """struct __align__(8) S { int a; char b; }; __shared__ S s[64], copy[64];
        s[t].a = t; s[t].b = 1; __syncthreads();
        copy[t] = s[63 - t]; __syncthreads();
        atomicAdd(y, copy[t ^ 1].b);""",
        [256],
    ),
    "a read for one thread, which the compiler does in all": (
        """__shared__ int s;
        if (t == 0) s = x[3];
        __threadfence_block();
        atomicAdd(y, t == 0 ? s : 0);""",
        [12],
    ),
    "guarded reads of unwritten elements, which the compiler does anyway": (
        """__shared__ int s[4];
        int count = x[2], sum = 0, own[8];
        if (t < count) s[t] = 5;
        __syncthreads();
        for (int i = 0; i < 4; ++i) if (i < count) sum += s[i];
        for (int i = 0; i < count; ++i) own[i] = 1;
        for (int i = 0; i < 8; ++i) if (i < count) sum += own[i];
        if (t == 0) assert(atomicAdd(y, sum + own[x[1]]) < 52);""",
        [52],
    ),
    "a flag that one thread waits for, and a shuffle passes on": (
        """if (blockIdx.x == 3 && t == 0) { y[2] = 5; __threadfence(); atomicExch(y + 1, 1); }
        if (blockIdx.x || t >= 32) return;
        int seen = 0;
        while (t == 0 && !(seen = atomicOr(y + 1, 0))) {}
        if (__shfl_sync(~0u, seen, 0)) { __threadfence(); atomicAdd(y, y[2]); }""",
        [160],
    ),
    "order through a chain of flags": (
        """if (t) return;
        if (blockIdx.x) { while (!*(volatile int*)(y + blockIdx.x)) {} __threadfence(); } else y[9] = 6;
        if (blockIdx.x == 3) y[0] = y[9]; else { __threadfence(); *(volatile int*)(y + blockIdx.x + 1) = 1; }""",
        [6],
    ),
    "a ticket lock, whose holder counts on with a volatile": (
        """if (t % 32) return;
        volatile int* serving = y + 2;
        for (int mine = atomicAdd(y + 1, 1); *serving != mine;) {}
        __threadfence(); y[0] += 1; __threadfence();
        *serving = *serving + 1;""",
        [8, 8, 8],
    ),
    "two threads that take turns at one flag": (
        """volatile int* turn = y + 1;
        if (t || blockIdx.x > 1) return;
        for (int i = 0; i < 3; ++i) {
          while (*turn != blockIdx.x) {}
          __threadfence(); y[0] = 2 * y[0] + blockIdx.x; __threadfence();
          *turn = !blockIdx.x;
        }""",
        [21],
    ),
    "a flag that anyone may raise, and one thread's progress that all watch": (
        """volatile int* v = y;
        if (!v[0] && x[t] > 5) v[0] = 1;
        if (t + blockIdx.x == 0) v[1] = v[1] + 4; else if (v[1] > 4) atomicAdd(y, 1);""",
        [1, 4],
    ),
    "each warp at a barrier of its own, by the same name": (
        """__shared__ int s[64]; s[t] = t; asm volatile("bar.sync 1, 32;" ::: "memory"); atomicAdd(y, s[t ^ 31]);""",
        [4 * 63 * 32],
    ),
    "variables that are unset, and dropped": (
        """struct { int a; char b; } padded, copies[2]; int chosen, items[4];
        padded.a = 1, padded.b = 2; copies[t % 2] = padded;
        if (t % 32 == 0) chosen = 3;
        chosen = __shfl_sync(~0u, chosen, 0);
        for (int i = 0; i < 4; ++i) if (i < x[2]) items[i] = x[i];
        for (int i = 0; i < 4; ++i) items[i] = items[i] > 0 ? 2 * items[i] : 0;
        if (t == 1) atomicAdd(y, chosen + items[1] + copies[t % 2].b);""",
        [28],
    ),
    "the last block reads volatile results, as in the programming guide": (
        """volatile int* results = y + 4;
        if (t) return;
        results[blockIdx.x] = x[blockIdx.x]; __threadfence();
        if (atomicInc((unsigned*)y + 1, 9) == 3) y[0] = results[1] + results[2];""",
        [3],
    ),
    "bit fields, padding and a NaN that is meant, beside an unset variable": (
        """struct { unsigned low : 3, high : 5; } bits; struct Padded { double d; int i; } padded;
        bits.low = 1, bits.high = x[2], padded.d = 0, padded.i = 3;
        if (t || blockIdx.x) return;
        y[0] = bits.low + bits.high, *(Padded*)(y + 2) = padded, *(float*)(y + 8) = 0.f / 0.f;""",
        [3, 0, 0, 0, 3],
    ),
    "threads that leave early": ("if (t > 40) return; __syncthreads(); __syncwarp(); atomicAdd(y, 1);", [164]),
}


@pytest.mark.parametrize("name", RIGHT)
def test_no_false_alarm(name):
    body, expected = RIGHT[name]
    for order in session.ORDERS:
        with session.using(order=order):
            assert run(body, grid=4)[: len(expected)].tolist() == expected


@pytest.mark.parametrize(
    ("body", "message", "first"),
    [
        ("y[0] = x[5];", "racing writes of the same value to global memory", 5),
        (
            "if (t < 32) { y[t] = 1; __syncthreads(); y[t] += x[t]; } else { __syncthreads(); atomicAdd(y + t, 1); }",
            "warps at different barriers",
            1,
        ),
        ("if (t > 15) return; y[t] = __shfl_xor_sync(0xffff, t, 16);", "shuffle from an inactive lane", -1),
        (
            "float v = x[t] / 7.f; v = fmaf(v, v, __shfl_xor_sync(~0u, v * v, 2)); v += __shfl_xor_sync(~0u, v, 1);"
            "if (t > 3 && t < 8) *(float*)(y + 1) = v;",
            "racing writes of the same value to global memory",
            0,
        ),
        ("*(volatile int*)y = t;", "racing volatile writes to global memory", 63),
        ("y[t] = __ldg(y + t) + 2;", "write to what __ldg has read", 2),
        (
            "if (t < 2) { y[2 + t] = 4; __threadfence(); if (atomicAdd(y + 1, 1)) y[0] = y[3 - t]; }",
            "flag with no fence after it",
            4,
        ),
    ],
)
def test_a_warning_raises_nothing(body, message, first):
    with pytest.warns(KernelWarning, match=rf"{message} in k\n  <source>:3 "):
        assert run(body)[0] == first


def test_one_launch_reports_several_faults():
    with pytest.raises(nh.KernelError) as caught:
        run(
            "__shared__ int s[64];\ny[0] = t;\nif (t == 1) y[9] = x[64];\n"
            "if (t == 2) y[10] = s[x[t] + 9];\nif (!t) s[0] = 1;"
        )
    assert {fault.kind for fault in caught.value.faults} == {"race", "out of bounds", "unwritten read"}


def test_a_read_at_a_fixed_address_is_still_checked():
    with pytest.raises(nh.KernelError, match="read of unwritten shared s in k\n  <source>:4"):
        run("__shared__ int s[4]; if (t < 2) s[t] = 1; __syncthreads();\ny[t] += x[3] ? s[2] : 0;")


def test_a_loop_may_wait_through_a_call():
    prelude = "__device__ __noinline__ int peek(int* flag) { return atomicAdd(flag, 0); }"
    assert run("if (t == 63) atomicExch(y, 1); else while (!peek(y)) {}", prelude)[0] == 1


def test_exit_and_trap():
    np.testing.assert_array_equal(run('if (t > 3) asm volatile("exit;"); y[t] = 1;'), LANES < 4)
    for call in ("__trap()", "__brkpt()"):
        with pytest.raises(nh.KernelError, match="trap in k\n  <source>:3  thread 7"):
            run(f"if (t == 7) {call};")


def test_library_atomics_managed_variables_and_the_grid_group():
    prelude = "#include <cuda/atomic>\n#include <cooperative_groups.h>\n__managed__ int step = 2;"
    body = """cuda::atomic_ref<int, cuda::thread_scope_device> lock(y[1]);
    while (lock.exchange(1, cuda::memory_order_acquire)) {}
    y[0] += step * cooperative_groups::this_grid().thread_rank();
    lock.store(0, cuda::memory_order_release);"""
    assert run(body, prelude, grid=2)[0] == 127 * 128


def test_a_kernel_is_told_of_all_that_it_lacks_at_once():
    body = """*(void**)y = malloc(4);
    asm volatile("wgmma.fence.sync.aligned; wgmma.fence.sync.aligned;");
    asm volatile("mov.u32 %0, %%clusterid.x; barrier.cluster.arrive;" : "=r"(y[2]));"""
    with pytest.raises(nh.IncompleteError) as caught:
        run(body)
    assert str(caught.value).splitlines() == [
        "<source>:3: the emulator does not support the function malloc in `call.uni`",
        "<source>:4: nor the instruction `wgmma.fence.sync.aligned`",
        "<source>:5: nor the operand %clusterid.x in `mov.u32`",
        "<source>:5: nor the instruction `barrier.cluster.arrive`",
    ]


def test_a_cause_comes_before_its_consequences():
    with pytest.raises(nh.KernelError) as caught:
        run("if (t < 20) y[16 * blockIdx.x + t] = t + 1;\nassert(blockIdx.x < 3 || t < 63);", grid=4)
    assert [fault.kind for fault in caught.value.faults] == ["out of bounds", "race", "failed assert"]


def test_a_tolerant_session_gets_the_results_of_a_launch_that_ends():
    with session.using(tolerant=True, log=[]) as now:
        assert run("y[t / 2] = t;")[1] == 3
        with pytest.raises(nh.KernelError, match="trap"):
            run("__trap();")
    assert [(record.ran, record.faults[0].kind) for record in now.log] == [(True, "race"), (False, "trap")]


@pytest.mark.parametrize(("lanes", "reaches"), [(1, False), (16, True)])
def test_an_inactive_lanes_value_is_followed_to_the_output(lanes, reaches):
    body = "if (t > 15) return; int v = __shfl_down_sync(0xffff, t, 1);\nif (t < x[0]) y[t] = v;"
    with session.using(log=[]) as now:
        run(body, x=LANES + lanes)
    (warning,) = now.log[0].warnings
    assert (warning.places, warning.reaches_output) == (("<source>:3",), reaches)
    assert ("reaches element 15 of y" in str(warning)) == reaches


@pytest.mark.parametrize("clamp", ["fmaxf(v, 2.f)", "fminf(v, -2.f)"])
def test_an_unwritten_row_is_found_behind_a_maximum_or_a_minimum(clamp):
    body = f"""__shared__ __align__(16) float s[32]; float v;
    if (t < 28 + x[0]) s[t] = t;
    __syncwarp();
    unsigned row = __cvta_generic_to_shared(s + t % 8 * 4);
    asm volatile("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {{%0}}, [%1];" : "=f"(v) : "r"(row) : "memory");
    y[t] = {clamp};"""
    assert run(body, block=32, x=LANES + 4)[:32].all()
    with pytest.raises(nh.KernelError, match="reaches element 28 of y"):
        run(body, block=32)


@pytest.mark.parametrize(
    ("prelude", "body"),
    [
        ("", "float sum; sum += x[t]; y[t] = sum;"),
        ("", "int pair[2]; pair[0] = 1; y[t] = pair[1];"),
        ("", "for (int i; i < 4; ++i) y[t] += 1;"),
        ("", "int first = 0, *to; if (t < 3) to = y; to[t] = first;"),
        ("__device__ int one(int n) { int v; if (n > 99) v = 1; return v; }", "y[t] = one(t);"),
        ("__device__ int positive(int n) { if (n > 3) return n; }", "y[t] = positive(t);"),
        (
            "__device__ int sign(int n) { if (n > 0) { return 1; } else if (n < 0) { return -1; } }",
            "y[t] = sign(x[t]);",
        ),
        ("struct Sum { float v; __device__ void add(int n) { v += n; } };", "Sum s; s.add(t); y[t] = s.v;"),
    ],
)
def test_an_unset_variable_is_found_whatever_the_optimiser_makes_of_it(prelude, body):
    with pytest.raises(nh.KernelError, match="never set"):
        run(body, prelude)


def test_a_variable_that_only_some_data_leaves_unset():
    body = "int v; if (x[t] >= 0) v = 1;\ny[t] = v;"
    assert run(body).all()
    with pytest.raises(nh.KernelError, match=r"never set in k\n  <source>:4  thread 0 .*\n  it reaches element 0 of y"):
        run(body, x=LANES - 1)


def test_virtual_functions():
    prelude = """struct Same { __device__ virtual int f(int v) { return v; } };
    struct Twice : Same { __device__ int f(int v) { return 2 * v; } };"""
    y = run("Same a; Twice b; Same* p = x[t] % 2 ? &b : &a; y[t] = p->f(t);", prelude)
    np.testing.assert_array_equal(y, LANES * (1 + LANES % 2))


def test_printf(capsys):
    run(
        r'if (t < 2) printf("%d|%-4s|%6.2f|%lld|%#x|%c|%*u|100%%\n",'
        '-t, t ? "é" : "ab", t / 4.f, 1ll << 40, 255, 65, 3, t);'
    )
    assert (
        capsys.readouterr().out
        == "0|ab  |  0.00|1099511627776|0xff|A|  0|100%\n-1|é   |  0.25|1099511627776|0xff|A|  1|100%\n"
    )


def counted(body, block=64):
    source = f"__global__ void k(float* y, const float* x) {{ int t = threadIdx.x;\n{body}\n}}"
    return nh.Kernel.from_source(source, "k").count(np.zeros(4096, "f4"), np.ones(4096, "f4"), block=block)


def test_counters_by_line():
    counters = counted("float v = x[32 * t];\nv = fmaf(v, v, 2) * v;\ny[t + 1] = v;")
    assert (counters.bytes_read, counters.bytes_moved, counters.flops) == (256, 512, 192)
    rows = [(line.place, line.flops, line.requests, line.sectors_per_request) for line in counters.lines]
    assert rows == [("<source>:2", 0, 2, 32), ("<source>:3", 192, 0, 0), ("<source>:4", 0, 2, 5)]


@pytest.mark.parametrize(
    ("type_", "index", "conflicts"),
    [
        ("float", "t", 0),
        ("float", "2 * t", 1),
        ("float", "32 * t", 31),
        ("float", "33 * t", 0),
        ("float", "t / 16 * 32", 1),
        ("double", "t", 0),
        ("double", "2 * t", 2),
        ("char", "t", 0),
    ],
)
def test_bank_conflicts(type_, index, conflicts):
    fill = f"__shared__ {type_} s[1056]; for (int i = t; i < 1056; i += 32) s[i] = x[i]; __syncthreads();"
    line = counted(f"{fill}\ny[t] = s[{index}];", block=32).lines[-1]
    assert (line.shared_requests, line.bank_conflicts) == (1, conflicts)


def test_the_check_marks_unexecuted_lines_and_keeps_warnings_and_prints(capsys):
    source = """__global__ void k(float* y, const float* x, int n, int* flag) {
      *flag = 1;
      if (n < 0)
        atomicAdd(flag, 2);
      for (int i = threadIdx.x; i < n; i += 2) y[i] = x[i];
      if (threadIdx.x == 0) printf("n is %d", n);
    }"""

    def layer(x):
        y = nh.empty(x.shape)
        nh.Kernel.from_source(source, "k")(y, np.ascontiguousarray(x), x.size, np.zeros(1, np.int32), block=2)
        return y

    with warnings.catch_warnings(action="error"):
        result = nh.validate(layer, [(3,)], checks=["gpu"])["gpu"]
    assert result.status == "passed"
    assert [(listing.text, listing.marks) for listing in result.listings] == [(source, (4,))]
    assert "<source>: no case executed line 4" in result.unverified
    assert "racing writes of the same value" in result.notes[0] and result.notes[1] == "k printed: n is 3"
    assert capsys.readouterr().out == ""


def validated(source, reference, shared=0, **options):
    kernel = nh.Kernel.from_source(f"__global__ void k(float* y) {{ int t = threadIdx.x;\n{source} }}", "k", **options)
    layer = lambda x: kernel(y := x.copy(), block=len(x), shared=shared) or y  # noqa: E731
    return nh.validate(
        layer, [(20,)], reference=reference, batched=False, checks=["reference", "gpu"], case="float32,normal"
    )


def test_the_check_traces_a_nan_of_the_emulators_own_to_its_line():
    shifted = "float v = __shfl_down_sync(~0u, y[t], 1);\ny[t] = t < {} ? v : 0;"
    report = validated(shifted.format(20), lambda x: np.append(x[1:], 0))
    assert report["gpu"].status == "failed" and "<source>:2  thread 19 of block 0 gets NaN from lane 20" in str(report)
    assert validated(shifted.format(19), lambda x: np.append(x[1:], 0)).ok


def test_the_check_names_approximations_and_what_a_launcher_must_opt_in_to():
    report = validated("y[t] = tanhf(y[t]);", np.tanh, shared=50_000, options="--use_fast_math")
    assert "tanh.approx.f32 at <source>:2 may have a relative error of 4.9e-04" in report["gpu"].notes
    assert "tanh.approx" in report["reference"].message and any("opts in" in gap for gap in report.unverified)


def test_the_check_sees_unwritten_bytes_by_their_second_pattern():
    kernel = nh.Kernel.from_source("__global__ void k(float* y, unsigned char* mask) { y[0] += mask[0]; }", "k")
    result = nh.validate(lambda x: kernel(y := x.copy(), nh.empty(1, np.uint8), block=1) or y, [(1,)], checks=["gpu"])
    assert "depends on unwritten memory" in result["gpu"].message


LIBRARY = {
    **{name: getattr(np, name) for name in "exp2 expm1 log2 log10 log1p tan sinh cosh cbrt floor rint trunc".split()},
    **{name: getattr(np, f"arc{name[1:]}") for name in "asin acos atan asinh atanh".split()},
    **{name: getattr(scipy.special, name) for name in "erfc erfinv erfcx exp10 j0".split()},
    "tgamma": scipy.special.gamma,
    "normcdf": scipy.special.ndtr,
    "rsqrt": lambda x: x**-0.5,
    "sinpi": lambda x: np.sin(np.pi * x),
    "pow(v, T(2.5))": lambda x: x**2.5,
    "atan2(v, T(-2))": lambda x: np.arctan2(x, -2),
    "hypot(v, T(3))": lambda x: np.hypot(x, 3),
    "fmod(T(7), v)": lambda x: np.fmod(7, x),
    "ldexp(v, 9)": lambda x: 512 * x,
    "lgamma(v + 3)": lambda x: scipy.special.gammaln(x + 3),
}


@pytest.mark.parametrize(("c_type", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_more_of_the_maths_library(c_type, dtype):
    calls = "".join(f"*y++ = {name if '(' in name else name + '(v)'};" for name in LIBRARY)
    source = f"""using T = {c_type};
    __global__ void k(T* y, T* x) {{ T v = x[threadIdx.x]; y += threadIdx.x * {len(LIBRARY)}; {calls} }}"""
    x, y = np.linspace(0.01, 0.8, 32, dtype=dtype), nh.empty((32, len(LIBRARY)), dtype)
    nh.Kernel.from_source(source, "k")(y, x, block=32)
    expected = np.stack([function(x.astype(np.float64)) for function in LIBRARY.values()], 1)
    np.testing.assert_allclose(y, expected, rtol=12 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("single", "header", "dtype"), [("__half", "fp16", "float16"), ("__nv_bfloat16", "bf16", "bfloat16")]
)
def test_the_half_headers(single, header, dtype):
    source = f"""#include <cuda_{header}.h>
    using H = {single}; using H2 = {single}2;
    __global__ void k(H2 (*y)[32], H* total, const H2* x) {{
      int t = threadIdx.x; H2 v = x[t];
      H2 all[] = {{v * v - v, v / (v + v), h2exp(v), h2log(v), h2sqrt(v), h2sin(v), __hmax2(__hneg2(v), v),
                  __hlt2(v, v * v), __shfl_xor_sync(~0u, v, 1), H2(H(t), H(double(t)))}};
      for (int i = 0; i < 10; ++i) y[i][t] = all[i];
      atomicAdd(total + t % 2, H(1.f)); atomicAdd((H2*)total + 1, H2(H(1), H(2)));
    }}"""
    y, total, x = nh.empty((10, 64), dtype), nh.empty(4, dtype), nh.empty(64, dtype)
    x[:], total[:] = np.arange(1, 65) / 16, 0
    nh.Kernel.from_source(source, "k")(y, total, x, block=32)
    v = x.astype(np.float64)
    expected = [
        (x * x).astype(float) - v,
        v * 0 + 0.5,
        np.exp(v),
        np.log(v),
        v**0.5,
        np.sin(v),
        v,
        v > 1,
        v[np.arange(64) ^ 2],
        np.arange(64) // 2,
    ]
    np.testing.assert_allclose(y.astype(float), np.array(expected), rtol=2**-7 if header == "bf16" else 2**-10)
    assert total.astype(float).tolist() == [16, 16, 32, 64]
