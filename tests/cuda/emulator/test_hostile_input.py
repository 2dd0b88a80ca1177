"""No kernel, and no PTX, may crash or hang the process."""

import contextlib
import random
import re
import signal
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import notebook_harness as nh
from notebook_harness.cuda import session
from notebook_harness.cuda.emulator import loading
from notebook_harness.cuda.emulator.instructions.table import TABLE
from tests.cuda.emulator.harness import execute, launch

SEED = """struct Pair { int a, b; };
__device__ __noinline__ Pair swap(Pair p, int n) { return n > 0 ? swap({p.b, p.a + 1}, n - 1) : p; }
__device__ int twice(int v) { return 2 * v; }
__device__ int (*table[1])(int) = {twice};
__constant__ float weights[4] = {1, 2, 3, 4};
extern "C" __global__ void k(int* y, float4* x) {
  __shared__ float s[64];
  int t = threadIdx.x, local[8];
  for (int i = 0; i < 8; ++i) local[i] = y[i] + i;
  float4 v = x[t];
  s[t] = __expf(v.x) * weights[t % 4] + v.w;
  __syncthreads();
  while (atomicAdd(y + 9, 1) < 3) __threadfence();
  int got = __shfl_xor_sync(~0u, local[t % 8], 1) + table[y[0]](swap({t, 1}, t % 3).a);
  if (got < 0) printf("%d %s", got, "negative");
  y[64 + t] = got / (int(s[63 - t]) | 1);
}"""
LOOP = "__global__ void k(volatile int* y) { for (unsigned i = 0; i != 1; i += 2) y[threadIdx.x] = i; }"


@pytest.fixture(scope="module", autouse=True)
def _short_patience():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_STEPS", 2**18)
        yield


def run_ptx(ptx):
    launch(ptx, "k", np.zeros(128, np.int32), np.zeros(256, np.float32), grid=1, block=64)


def test_the_ptx_that_gets_mangled_is_sound():
    run_ptx(nh.Kernel.from_source(SEED, "k").compile().ptx)


def test_an_instruction_without_operands_is_refused():
    with pytest.raises(nh.IncompleteError):
        nh.Kernel.from_source('__global__ void k() { asm volatile("mov.b32;"); }', "k")(block=1)


@pytest.mark.parametrize("seed", range(150))
def test_mangled_ptx_runs_or_is_refused(seed):
    rng = random.Random(seed)
    ptx = re.sub(
        r"(?m)^\s*(\.loc\b|\.file\b|//).*|(?s:\.section.*)", "", nh.Kernel.from_source(SEED, "k").compile().ptx
    )
    tokens = re.findall(r"%\w+|\.?[\w$]+|\s+|.", ptx)
    odd = ["0", "-1", "3", "4096", "99999999999999999999", "", ".v4", ".pred", ".b128", ".param", "{", "_"]
    for _ in range(1 + seed % 3):
        place = rng.choice([i for i, token in enumerate(tokens) if token.strip(" \t\n,;")])
        alike = [token for token in tokens if token[:1] == tokens[place][:1]]
        tokens[place] = rng.choice(rng.choice([alike, alike, alike, odd, tokens]))
    with contextlib.suppress(nh.KernelError, nh.IncompleteError):
        run_ptx("".join(tokens))


@pytest.mark.parametrize("seed", range(200))
def test_any_mix_of_a_rows_types_and_modifiers_runs_or_is_refused(seed):
    rng = random.Random(seed)
    opcode = rng.choice(sorted(TABLE))
    row = rng.choice(TABLE[opcode])
    flags = rng.sample(sorted(row.flags), min(len(row.flags), rng.randint(0, 2)))
    types = rng.choices(sorted(row.types), k=2 if opcode in ("cvt", "set", "slct", "dp4a") else 1) if row.types else []
    operands = ["%d", "[%cell]" if opcode in ("atom", "ld") else "%a0", "%a1", "%a2"][: rng.randint(2, 4)]
    with contextlib.suppress(nh.KernelError, nh.IncompleteError):
        execute(f"{'.'.join([opcode, *flags, *types])} {', '.join(operands)};", "b64", ["b64"] * 3, [[0, -1, 2**63]])


def test_recursion_that_never_gets_deep_is_an_endless_loop():
    source = """__device__ __noinline__ float f(int n) { return n < 2 ? n : sqrtf(f(n - 1) * f(n - 2)); }
    __global__ void k(float* y, int n) { *y = f(n); }"""
    with pytest.raises(nh.KernelError, match="endless loop in k\n  <source>:1"):
        nh.Kernel.from_source(source, "k")(np.zeros(1, np.float32), 90, block=1)


OPERATORS = {
    "({} + {})": lambda a, b: a + b,
    "({} - {})": lambda a, b: a - b,
    "({} * {})": lambda a, b: a * b,
    "({} ^ {})": lambda a, b: a ^ b,
    "({} >> ({} & 31))": lambda a, b: a >> (b & 31),
    "({} / ({} | 1))": lambda a, b: a // (b | 1),
    "unsigned({} < {})": lambda a, b: (a < b).astype(np.uint32),
    "unsigned(min(int({}), int({})))": lambda a, b: np.minimum(a.view("i4"), b.view("i4")).view("u4"),
    "__shfl_sync(~0u, {}, {})": lambda a, b: a[np.arange(64) // 32 * 32 + b % 32],
    "exchange({}, {})": lambda a, b: a[b % 64],
    "repeat({}, {})": lambda a, b: a * np.uint32(3) ** (b % 5),
}
HELPERS = """__device__ __noinline__ unsigned exchange(unsigned a, unsigned b) {
  __shared__ unsigned s[64]; __syncthreads(); s[threadIdx.x] = a; __syncthreads(); return s[b % 64]; }
__device__ unsigned repeat(unsigned a, unsigned b) { for (unsigned i = 0; i < b % 5; ++i) a *= 3; return a; }"""
X = np.random.default_rng(0).integers(0, 2**32, 64, np.uint32)
STEPS = st.lists(
    st.tuples(st.sampled_from(list(OPERATORS)), st.integers(0, 9), st.integers(0, 9)), min_size=4, max_size=12
)


@settings(max_examples=20)
@given(STEPS, st.sampled_from(session.ORDERS))
def test_a_random_kernel_agrees_with_numpy_and_has_no_fault(steps, order):
    values, lines = [X, np.arange(64, dtype=np.uint32)], ["unsigned v0 = x[threadIdx.x], v1 = threadIdx.x;"]
    for form, *picks in steps:
        a, b = (len(values) - 1 - pick % len(values) for pick in picks)
        lines.append(f"unsigned v{len(values)} = {form.format(f'v{a}', f'v{b}')};")
        values.append(OPERATORS[form](values[a], values[b]))
    lines += [f"y[{i}][threadIdx.x] = v{i};" for i in range(len(values))]
    y = nh.empty((len(values), 64), np.uint32)
    with session.using(order=order):
        nh.Kernel.from_source(
            f"{HELPERS} __global__ void k(unsigned (*y)[64], unsigned* x) {{ {' '.join(lines)} }}", "k"
        )(y, X, block=64)
    np.testing.assert_array_equal(y, values)


@given(
    st.integers(0, 2**64 - 1)
    | st.builds(
        lambda n, shift, offset: (2 * n + 1 << shift) + offset,
        st.integers(0, 511),
        st.sampled_from([23, 39]),
        st.integers(-9, 300),
    )
)
def test_any_address_is_either_inside_an_array_or_a_finding(address):
    source = """__global__ void k(int* y, size_t address) {
      __shared__ int s[4]; s[threadIdx.x] = 1; int* p = (int*)address;
      p[0] = y[1] + __ldg(p + 1) + atomicAdd(p, s[y[0] & 0]) + ((int4*)p)->w; printf((char*)address); }"""
    guarded = np.zeros(3 * 64, np.int32)
    with contextlib.suppress(nh.KernelError), session.using(log=[]):
        nh.Kernel.from_source(source, "k")(np.frombuffer(memoryview(guarded)[64:128], np.int32), address, block=1)
    assert not guarded[:64].any() and not guarded[128:].any()


@pytest.mark.parametrize(("grid", "block"), [((2**31 - 1, 65535, 65535), 1), (2**21, 1024)])
def test_a_huge_launch_is_refused(grid, block):
    with pytest.raises(nh.IncompleteError, match="smaller problem"):
        nh.Kernel.from_source(LOOP, "k")(np.zeros(1024, np.int32), grid=grid, block=block)


def test_ctrl_c_stops_a_launch(monkeypatch):
    monkeypatch.setattr(loading, "_STEPS", 2**33)
    kernel, y = nh.Kernel.from_source(LOOP, "k"), np.zeros(1, np.int32)
    with pytest.raises(nh.KernelError, match="out-of-bounds"), pytest.MonkeyPatch.context() as patch:
        patch.setattr(loading, "_STEPS", 2**18)
        kernel(y[:0], block=1)  # compiles it
    previous, start = signal.signal(signal.SIGVTALRM, signal.default_int_handler), time.process_time()
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
        with pytest.raises(KeyboardInterrupt):
            kernel(y, block=1)
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    assert y[0] > 0 and time.process_time() - start < 5


def test_a_validation_is_quick_to_call_the_same_loop_endless_again(monkeypatch):
    monkeypatch.setattr(loading, "_STEPS", 2**23)
    kernel, reached = nh.Kernel.from_source(LOOP, "k"), np.zeros((2, 1), np.int32)
    with session.using(log=[]):
        for y in reached:
            with pytest.raises(nh.KernelError, match="endless loop"):
                kernel(y, block=1)
    assert reached[1] < reached[0] / 32
