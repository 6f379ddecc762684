// Makes softmax.cu the op torch.ops.example.softmax. Keeping torch's headers away from nvcc keeps the build short.
#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/library.h>

cudaError_t launch_softmax(const float* input, float* output, long rows, long width, cudaStream_t stream);

at::Tensor softmax(const at::Tensor& x) {
  TORCH_CHECK_VALUE(x.is_cuda() && x.dim() == 2 && x.is_contiguous(), "x must be a contiguous CUDA matrix");
  const c10::cuda::CUDAGuard device(x.device());
  at::Tensor result = x.new_empty(x.sizes());
  if (x.numel() == 0) return result;
  C10_CUDA_CHECK(launch_softmax(x.const_data_ptr<float>(), result.data_ptr<float>(), x.size(0), x.size(1),
                                c10::cuda::getCurrentCUDAStream()));
  return result;
}

TORCH_LIBRARY(example, library) { library.def("softmax", softmax); }
