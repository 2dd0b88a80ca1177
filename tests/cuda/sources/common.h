// A header as a training program would have it: host helpers beside device ones.
#ifndef COMMON_H
#define COMMON_H
#include <cublas_v2.h>
#include <cuda_runtime.h>
#include <float.h>
#include <stdio.h>
#include <stdlib.h>
#include <string>
#include <vector>

#define ON_DEVICE __device__ __forceinline__
#define CEIL_DIV(a, b) (((a) + (b) - 1) / (b))

static cublasHandle_t handle;
cudaDeviceProp properties;
std::vector<std::string> messages = {"a { brace", "a ; semicolon"};

void check(cudaError_t error, const char* file, int line);
inline void check(cudaError_t error) {
  if (error != cudaSuccess) exit(EXIT_FAILURE);  // } in a comment
}

class Timer {
 public:
  Timer() : label{"timer"}, count{0} { cudaEventCreate(&start); }
  ~Timer() { cudaEventDestroy(start); }

 private:
  std::string label;
  int count;
  cudaEvent_t start;
};

template <class Element> struct alignas(16) Packed {
  static constexpr int size = 16 / sizeof(Element);
  Element items[size];
  __device__ Element& operator[](int i) { return items[i]; }
  void dump() const { fprintf(stderr, "%f\n", double(items[0])); }
};

ON_DEVICE float warp_sum(float value) {
  for (int offset = 16; offset > 0; offset /= 2) value += __shfl_xor_sync(0xffffffff, value, offset);
  return value;
}
#endif
