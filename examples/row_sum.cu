// Sums each row of a matrix, with one block of 128 threads per row. It has a race.
#include <cstdio>
#include <vector>

__global__ void row_sum(float* sums, const float* x, int n) {
  __shared__ float partial[128];
  int t = threadIdx.x;
  float sum = 0;
  for (int i = t; i < n; i += 128) sum += x[blockIdx.x * n + i];
  partial[t] = sum;
  for (int half = 64; half > 0; half /= 2) {
    if (t < half) partial[t] += partial[t + half];
    __syncthreads();
  }
  if (t == 0) sums[blockIdx.x] = partial[0];
}

int main() {
  std::vector<float> ones(1000, 1);
  float* x;
  cudaMallocManaged(&x, 1001 * sizeof(float));
  cudaMemcpy(x, ones.data(), 1000 * sizeof(float), cudaMemcpyDefault);
  row_sum<<<1, 128>>>(x + 1000, x, 1000);
  cudaDeviceSynchronize();
  std::printf("%g\n", x[1000]);
}
