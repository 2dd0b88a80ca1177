"""Asynchronous copies, mbarriers and the grid's barrier, bare and through NVIDIA's headers."""

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda import session
from tests.cuda.emulator.harness import execute
from tests.cuda.emulator.test_execution import LANES, run

pytestmark = pytest.mark.filterwarnings("error::notebook_harness.cuda.faults.KernelWarning")


@pytest.mark.parametrize("size", [4, 8, 16])
def test_a_short_source_is_filled_out_with_zeros_and_not_read_past(size):
    source = f"""__global__ void k(unsigned char* y, const unsigned char* x, int n) {{
      __shared__ uint4 s;
      s = {{~0u, ~0u, ~0u, ~0u}};
      asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], {size}, %2; cp.async.wait_all;"
                   :: "l"(__cvta_generic_to_shared(&s)), "l"(x), "r"(n) : "memory");
      *(uint4*)y = s; }}"""
    for count in (0, 1, size - 1, size):
        y, x = np.zeros(16, np.uint8), np.arange(1, count + 1, dtype=np.uint8)
        nh.Kernel.from_source(source, "k")(y, x if count else None, count, block=1)
        assert y.tolist() == [*x, *[0] * (size - count), *[255] * (16 - size)]


def test_a_copy_may_ignore_its_source_and_carry_a_cache_policy():
    code = """.shared .align 4 .b8 s[4]; createpolicy.fractional.L2::evict_last.b64 %bits, 1.0;
    cp.async.ca.shared.global.L2::cache_hint [s], [%cell], 4, %a1, %bits; cp.async.wait_all; ld.shared.b32 %d, [s];"""
    assert execute(code, "b32", ["b32", "pred"], [[7, 0], [7, 1]]) == [7, 0]


class Mbarrier:
    """The ISA's description, step by step."""

    def __init__(self, count):
        self.phase, self.expected, self.pending = 0, count, count

    def arrive(self, count=1, drops=False):
        before = self.pending
        self.expected -= count * drops
        self.pending -= count
        if not self.pending:
            self.phase, self.pending = self.phase + 1, self.expected
        return before


@pytest.mark.parametrize("seed", range(6))
def test_an_mbarrier_follows_its_model(seed):
    """Each step shifts what it sees into the result."""
    rng, model, expected = np.random.default_rng(seed), Mbarrier(4), 0
    code = [".shared .align 8 .b64 m; .reg .b64 %s, %seen; mbarrier.init.shared.b64 [m], 4; mov.b64 %d, 0;"]

    def see(instruction, value, is_test=True):
        nonlocal expected
        code.append(f"{instruction}; {'selp.b64 %seen, 1, 0, %p;' if is_test else ''} mad.lo.u64 %d, %d, 5, %seen;")
        expected = (5 * expected + int(value)) % 2**64

    for step in rng.integers(5, size=12):
        phase = model.phase
        if step == 0 and model.pending > 2:
            see(
                "mbarrier.arrive.noComplete.shared.b64 %s, [m], 2; mbarrier.pending_count.b64 %seen, %s",
                model.arrive(2),
                False,
            )
        elif step == 1:
            code.append("cp.async.mbarrier.arrive.shared.b64 [m]; cp.async.mbarrier.arrive.noinc.shared.b64 [m];")
            model.arrive()
        else:
            drops = step == 2 and model.expected > 2
            code.append(f"mbarrier.{'arrive_drop' if drops else 'arrive'}.shared::cta.b64 %s, [m];")
            model.arrive(drops=drops)
            see("mbarrier.test_wait.shared.b64 %p, [m], %s", model.phase != phase)
        see("mbarrier.test_wait.parity.shared.b64 %p, [m], 0", model.phase % 2)
    assert execute(" ".join([*code, "mbarrier.inval.shared.b64 [m];"]), "b64", [], [[]]) == [expected]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("mbarrier.init.shared.b64 [m], 0;", "count out of range"),
        ("mbarrier.init.shared.b64 [m], 2; mbarrier.arrive.noComplete.shared.b64 %d, [m], 2;", "count out of range"),
        (
            "mbarrier.init.shared.b64 [m], 2; mbarrier.inval.shared.b64 [m]; mbarrier.arrive.b64 %d, [m];",
            "not initialised",
        ),
        ("mbarrier.init.shared.b64 [m], 2; st.shared.b64 [m], 0; mbarrier.arrive.b64 %d, [m];", "not initialised"),
        ("mbarrier.init.b64 [%cell], 1;", "wrong kind of memory"),
        ("st.shared.b64 [m], 0; cp.async.ca.shared.global [m], [m], 8;", "wrong kind of memory"),
    ],
)
def test_a_misuse_is_a_finding(code, message):
    with pytest.raises(nh.KernelError, match=message):
        execute(f".shared .align 8 .b64 m; mov.b64 %d, 0;\n{code.replace('; ', ';' + chr(10))}", "b64", [], [[]])


def test_threads_that_all_initialise_an_mbarrier_alike_get_a_warning():
    body = """__shared__ cuda::barrier<cuda::thread_scope_block> barrier;
    if (t % 16 == 0) init(&barrier, 64);
    __syncthreads(); y[t] = t; barrier.arrive_and_wait(); if (!t) y[0] = y[63];"""
    with pytest.warns(nh.KernelWarning, match="racing writes of the same value"):
        assert run(body, HEADERS)[0] == 63


HEADERS = """#include <cooperative_groups.h>
#include <cooperative_groups/memcpy_async.h>
#include <cuda/barrier>
#include <cuda/pipeline>
namespace cg = cooperative_groups;
#define UNLESS_FAULTY(statement) if (x[0] == 0) statement
"""
#: Each adds up four tiles of x, back to front. With x[0] set, it leaves out a wait.
STAGED = {
    "cuda::barrier": """__shared__ cuda::barrier<cuda::thread_scope_block> barrier;
        if (t == 0) init(&barrier, 64);
        block.sync();
        for (int i = 0; i < 4; ++i) {
          cuda::memcpy_async(block, s[0], x + 64 * i, 256, barrier);
          auto token = barrier.arrive();
          UNLESS_FAULTY(barrier.wait(cuda::std::move(token))); else block.sync();
          y[t] += s[0][63 - t];
          barrier.arrive_and_wait();
        }""",
    "cuda::pipeline of producers and consumers": """
        using Role = cuda::pipeline_role;
        __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> state;
        auto pipe = cuda::make_pipeline(block, &state, t < 32 ? Role::producer : Role::consumer);
        for (int i = 0; i < 4; ++i) {
          if (t < 32) {
            pipe.producer_acquire();
            cuda::memcpy_async(s[i % 2] + 2 * t, x + 64 * i + 2 * t, cuda::aligned_size_t<8>(8), pipe);
            pipe.producer_commit();
          } else {
            pipe.consumer_wait();
            if (x[0]) pipe.consumer_release();
            y[t] += s[i % 2][63 - t], y[t - 32] += s[i % 2][95 - t];
            UNLESS_FAULTY(pipe.consumer_release());
          }
        }""",
    "cuda::pipeline of one thread": """auto pipe = cuda::make_pipeline();
        for (int i = 0; i < 5; ++i) {
          pipe.producer_acquire();
          if (i < 4) cuda::memcpy_async(s[i % 2] + t, x + 64 * i + t, 4, pipe);
          pipe.producer_commit();
          UNLESS_FAULTY(cuda::pipeline_consumer_wait_prior<1>(pipe));
          block.sync();
          if (i) y[t] += s[(i - 1) % 2][63 - t];
          block.sync();
        }""",
    "cooperative groups": """for (int i = 0; i < 4; ++i) {
          cg::memcpy_async(block, s[0], x + 64 * i, 256);
          UNLESS_FAULTY(cg::wait(block)); else block.sync();
          y[t] += s[0][63 - t];
          block.sync();
        }""",
}


@pytest.mark.parametrize("name", STAGED)
def test_nvidias_wrappers(name):
    body = f"__shared__ alignas(16) int s[2][64]; auto block = cg::this_thread_block();\n{STAGED[name]}"
    x = np.arange(256, dtype=np.int32)
    for order in session.ORDERS:
        with session.using(order=order):
            np.testing.assert_array_equal(run(body, HEADERS, x=x), x.reshape(4, 64).sum(0)[::-1])
            with pytest.raises(nh.KernelError, match="race"):
                run(body, HEADERS, x=x + 1)


TRACKED = r"""#include <cuda_pipeline.h>
#include <cuda_awbarrier_primitives.h>
__device__ void wait(__mbarrier_t* m) {
  for (unsigned done = 0, at = __cvta_generic_to_shared(m); !done;)
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], 0; selp.b32 %0, 1, 0, p;}"
                 : "=r"(done) : "r"(at) : "memory");
}"""


@pytest.mark.parametrize("order", session.ORDERS)
@pytest.mark.parametrize("copier_waits", ["wait(m)", "__pipeline_commit(); __pipeline_wait_prior(0)"])
def test_a_copy_is_known_to_those_who_wait_at_its_own_mbarrier(order, copier_waits):
    body = f"""__shared__ int s[32]; __shared__ __mbarrier_t m[2];
    if (t < 2) __mbarrier_init(m + t, 32);
    __syncthreads();
    if (t < 32) {{
      __pipeline_memcpy_async(s + t, x + t, 4); __pipeline_arrive_on(m); __mbarrier_arrive(m);
      {copier_waits}; y[t] = s[t];
    }} else {{
      __mbarrier_arrive(m + 1); wait(m + x[0]); y[t] = s[t - 32];
    }}"""
    with session.using(order=order):
        np.testing.assert_array_equal(run(body, TRACKED), LANES % 32)
        with pytest.raises(nh.KernelError, match="race"):
            run(body, TRACKED, x=LANES + 1)


GRID = """auto grid = cooperative_groups::this_grid();
int i = grid.thread_rank(), value = i;
for (int round = 0; round < 3; ++round) {
  y[i % 64] = value;
  grid.sync();
  value = y[(i + 9) % 64];
  if (x[0]) __syncthreads(); else grid.sync();
}
y[i % 64] = value;"""


@pytest.mark.parametrize("order", session.ORDERS)
def test_the_grids_barrier(order):
    with session.using(order=order):
        with pytest.raises(nh.KernelError, match="race on global memory"):
            run(GRID, "#include <cooperative_groups.h>", block=8, grid=8, x=LANES + 1)
        np.testing.assert_array_equal(run(GRID, "#include <cooperative_groups.h>", block=8, grid=8), (LANES + 27) % 64)


@pytest.mark.parametrize("order", session.ORDERS)
@pytest.mark.parametrize("blocks", [2, 3])
def test_the_next_grid_barrier_orders_nothing_before_it(order, blocks):
    body = """int b = blockIdx.x;
    for (int round = 0; round < 2; ++round) {
      y[b] = x[round];
      cooperative_groups::this_grid().sync();
      y[8 + b] += y[(b + 1) % gridDim.x];
    }"""
    with session.using(order=order), pytest.raises(nh.KernelError, match="race on global memory"):
        run(body, "#include <cooperative_groups.h>", block=1, grid=blocks)


def test_a_grid_that_waits_for_itself_must_fit():
    with pytest.raises(nh.KernelError, match=r"grid\.sync\(\) needs all 217 blocks at once, and 216 fit"):
        run(GRID, "#include <cooperative_groups.h>", block=1024, grid=217)
