// The gradient of mse_loss. Its forward is a reduction in strided.cu, and cross entropy is in softmax.cu.

#include "common.cuh"

// A reduced loss has one upstream value for all elements, and so a `grad_stride` of 0.
template <typename T>
__global__ void mse_backward(T* d_prediction, T* d_target, const T* grad, Index grad_stride, Wide<T> factor, const T* prediction,
                             const T* target, Index count) {
  Index i = global_thread();
  if (i >= count) return;
  Wide<T> slope = 2 * factor * widen(grad[i * grad_stride]) * (widen(prediction[i]) - widen(target[i]));
  d_prediction[i] = T(slope);
  d_target[i] = T(-slope);
}
