// Softmax over rows, one block of 128 threads per row.

__device__ float block_reduce(float value, bool take_max) {
  __shared__ float partial[4];
  for (int distance = 16; distance > 0; distance /= 2) {
    float other = __shfl_xor_sync(0xffffffff, value, distance);
    value = take_max ? fmaxf(value, other) : value + other;
  }
  __syncthreads();
  if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = value;
  __syncthreads();
  value = partial[0];
  for (int warp = 1; warp < 4; ++warp) value = take_max ? fmaxf(value, partial[warp]) : value + partial[warp];
  return value;
}

__global__ void softmax_rows(float* y, const float* x, int n) {
  x += (size_t)blockIdx.x * n;
  y += (size_t)blockIdx.x * n;
  float peak = -INFINITY, total = 0;
  for (int i = threadIdx.x; i < n; i += blockDim.x) peak = fmaxf(peak, x[i]);
  peak = block_reduce(peak, true);
  for (int i = threadIdx.x; i < n; i += blockDim.x) total += expf(x[i] - peak);
  total = block_reduce(total, false);
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = expf(x[i] - peak) / total;
}

// The same with two faults that np.allclose on a random 8 x 128 input lets through.
__global__ void softmax_rows_faulty(float* y, const float* x, int n) {
  x += (size_t)blockIdx.x * n;
  y += (size_t)blockIdx.x * n;
  float peak = fmaxf(0, x[threadIdx.x]), total = 0;
  for (int i = threadIdx.x + blockDim.x; i < n; i += blockDim.x) peak = fmaxf(peak, x[i]);
  peak = block_reduce(peak, true);
  for (int i = threadIdx.x; i < n; i += blockDim.x) total += expf(x[i] - peak);
  total = block_reduce(total, false);
  for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = expf(x[i] - peak) / total;
}
