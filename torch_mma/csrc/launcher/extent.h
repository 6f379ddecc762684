// The memory that a tensor's elements take: whether it lies within their storage, and apart from another tensor's.
#pragma once

#include <ATen/core/Tensor.h>

namespace torch_mma {

bool exceeds_storage(const at::Tensor& x);

// Gives a copy-on-write `out` its own memory. True if it then lies apart from the operands, or exactly on `input`.
bool claim_output(const at::Tensor& out, const at::Tensor& a, const at::Tensor& b, const at::Tensor* input);

}  // namespace torch_mma
