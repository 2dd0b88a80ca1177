"""An autograd.Function whose forward and backward launch CUDA kernels through nh.Kernel.

notebook-harness check examples/torch_softplus.py
"""

import torch

import notebook_harness as nh

SOURCE = """
__global__ void softplus(float* y, const float* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) y[i] = fmaxf(x[i], 0.f) + log1pf(expf(-fabsf(x[i])));
}

__global__ void softplus_backward(float* d_x, const float* grad, const float* x, int n) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) d_x[i] = grad[i] / (1.f + expf(-x[i]));
}
"""
BLOCK = 128
forward_kernel = nh.Kernel.from_source(SOURCE, "softplus")
backward_kernel = nh.Kernel.from_source(SOURCE, "softplus_backward")


def launch(kernel, *tensors):
    tensors = [tensor.contiguous() for tensor in tensors]
    result = torch.empty_like(tensors[0])
    if count := result.numel():
        kernel(result, *tensors, count, grid=-(-count // BLOCK), block=BLOCK)
    return result


class Softplus(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return launch(forward_kernel, x)

    @staticmethod
    def backward(ctx, grad):
        return launch(backward_kernel, grad, *ctx.saved_tensors)


spec = nh.Spec(nh.from_torch(Softplus.apply), [("batch", "n")], reference=torch.nn.functional.softplus)
