// out = data * weight^T, three ways. Each is right to within rounding.

// A thread per output. The sum runs in order of k.
__global__ void per_thread(float* out, const float* data, const float* weight, int rows, int units, int depth) {
  int cell = blockIdx.x * blockDim.x + threadIdx.x;
  if (cell >= rows * units) return;
  float sum = 0;
  for (int k = 0; k < depth; ++k) sum += data[cell / units * depth + k] * weight[cell % units * depth + k];
  out[cell] = sum;
}

// A warp per output, which keeps the GPU busy when there are few rows. Each lane sums every 32nd
// term, and the lanes are then added up: another order, and so other rounding.
__global__ void per_warp(float* out, const float* data, const float* weight, int rows, int units, int depth) {
  int cell = blockIdx.x;
  float sum = 0;
  for (int k = threadIdx.x; k < depth; k += 32) sum += data[cell / units * depth + k] * weight[cell % units * depth + k];
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(0xffffffff, sum, distance);
  if (threadIdx.x == 0) out[cell] = sum;
}

// A warp per output again. The lanes load side by side, but the terms are added in order of k.
__global__ void per_warp_in_order(float* out, const float* data, const float* weight, int rows, int units, int depth) {
  int cell = blockIdx.x;
  float sum = 0;
  for (int start = 0; start < depth; start += 32) {
    int k = start + threadIdx.x;
    float x = k < depth ? data[cell / units * depth + k] : 0, w = k < depth ? weight[cell % units * depth + k] : 0;
    for (int lane = 0; lane < min(32, depth - start); ++lane)
      sum += __shfl_sync(0xffffffff, x, lane) * __shfl_sync(0xffffffff, w, lane);
  }
  if (threadIdx.x == 0) out[cell] = sum;
}
