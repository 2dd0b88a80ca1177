// A PyTorch extension.
#include <ATen/cuda/CUDAContext.h>
#include <torch/extension.h>

#include <vector>

#define CHECK_INPUT(x) TORCH_CHECK(x.is_cuda(), #x " must be a CUDA tensor")

template <typename scalar_t> __global__ void squares(scalar_t* __restrict__ out, const scalar_t* __restrict__ in, int64_t n) {
  CUDA_KERNEL_LOOP(i, n) out[i] = in[i] * in[i] + 1;
}

template <typename scalar_t>
__global__ void row_sums(torch::PackedTensorAccessor32<scalar_t, 1, torch::RestrictPtrTraits> out,
                         const torch::PackedTensorAccessor32<scalar_t, 2, torch::RestrictPtrTraits> in) {
  if (threadIdx.x < in.size(1)) gpuAtomicAdd(&out[blockIdx.x], in[blockIdx.x][threadIdx.x]);
}

std::vector<torch::Tensor> backward(torch::Tensor grad, torch::Tensor in);

torch::Tensor forward(torch::Tensor in) {
  CHECK_INPUT(in);
  auto out = torch::empty_like(in);
  AT_DISPATCH_FLOATING_TYPES_AND_HALF(in.scalar_type(), "squares", ([&] {
    squares<scalar_t><<<64, 256>>>(out.data_ptr<scalar_t>(), in.data_ptr<scalar_t>(), in.numel());
  }));
  return out;
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("forward", &forward, "squares"); }
