// Each kernel in this folder has one planted fault. FAULTY chooses between the fault and its clean twin.
// A comment that starts with "!" gives the finding's headline, and marks each line that it must name.
// All run as 4 blocks of 64 threads. x holds 256 floats, y is 256 floats of nh.empty, and state is 16 zeros.
#pragma once

#define KERNEL(name) __global__ void name(float* y, const float* x, int* state, int n)
#define T int(threadIdx.x)
#define I int(blockIdx.x * blockDim.x + threadIdx.x)
#define UNLESS_FAULTY(statement) if (!FAULTY) statement
#define ASM(...) asm volatile(__VA_ARGS__ : "memory")
#define SHARED(pointer) "r"(unsigned(__cvta_generic_to_shared(pointer)))
