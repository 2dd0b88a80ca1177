// How a batch of matrices lies in memory.
#pragma once

#include "common.cuh"

// In elements. A broadcast operand has a batch stride of 0.
struct Strides {
  Index batch, row, column;
};
