"""A block's threads must fit in its registers, as ptxas counts them."""

import numpy as np
import pytest

import notebook_harness as nh
from notebook_harness.cuda.launch import Needs

HUNGRY = """__global__ void BOUNDS hungry(float* y, int rounds) {
  float sums[72];
#pragma unroll
  for (int i = 0; i < 72; ++i) sums[i] = i;
#pragma unroll 1
  for (int round = 0; round < rounds; ++round)
#pragma unroll
    for (int i = 0; i < 72; ++i) sums[i] = sums[i] / 2 + sums[(i + 1) % 72];
  y[threadIdx.x] = sums[0];
}
"""


def launch(threads, bounds="", options=()):
    kernel = nh.Kernel.from_source(HUNGRY, "hungry", defines={"BOUNDS": bounds}, options=options)
    kernel(y := np.zeros(threads, np.float32), 1, block=threads)
    assert (y == 1).all()


@pytest.mark.parametrize("options", [(), "-arch=sm_90a"])
def test_a_block_whose_registers_dont_fit_is_refused(options):
    launch(512, options=options)
    with pytest.raises(nh.KernelError, match=r"1024 threads, and at \d+ registers each only \d+ fit"):
        launch(1024, options=options)


@pytest.mark.parametrize(
    "how",
    [
        {"bounds": "__launch_bounds__(1024)"},
        {"options": "-maxrregcount 64"},
        {"options": "-Xptxas -v,--maxrregcount=64"},
        {"options": "-Xptxas -maxrregcount -Xptxas 64"},
    ],
)
def test_a_kernel_that_is_held_to_fewer_registers_fits(how):
    launch(1024, **how)


def test_registers_come_in_eights_and_warps_in_fours():
    largest = [Needs(registers=count).largest_block for count in (0, 64, 65, 89, 128, 129, 255)]
    assert largest == [1024, 1024, 896, 640, 512, 384, 256]


PROGRAM = """#include <cstdio>
int main() {
  float* y;
  cudaMalloc(&y, 4096);
  int blocks, threads;
  cudaOccupancyMaxPotentialBlockSize(&blocks, &threads, hungry);
  hungry<<<1, threads>>>(y, 1);
  printf("the suggested block gives %d\\n", cudaGetLastError());
  hungry<<<1, 1024>>>(y, 1);
  printf("the largest gives %s\\n", cudaGetErrorName(cudaGetLastError()));
}"""


@pytest.mark.parametrize(
    ("options", "gives"), [("", "cudaErrorLaunchOutOfResources"), ("-Xptxas=-maxrregcount=64", "cudaSuccess")]
)
def test_a_launcher_is_told_what_fits(script, options, gives):
    _, printed = script(HUNGRY + PROGRAM, "run", "--nvcc", f"-DBOUNDS= {options}", name="hungry.cu")
    assert "the suggested block gives 0" in printed and f"the largest gives {gives}" in printed, printed
