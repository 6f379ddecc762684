// Plans: found by a call's metadata, and replayed. runtime/encoding.py writes the words that `Plan` reads.
#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace torch_mma {

using Stack = std::vector<c10::IValue>;
using Arguments = c10::ArrayRef<c10::IValue>;

// Guards all of the launcher's state. Whoever holds it never calls Python, so it cannot deadlock with the GIL.
std::mutex& state_mutex();

// torch's global flag, and whether it applies to this thread's products now. _torch/precision.py adds the GPU's part.
bool is_tf32_switched_on();
bool has_tf32();

// Calls an op through the dispatcher, or only its Python kernel, which then sees conj and neg bits as they are.
void call_op(const char* name, Stack& stack);
void call_python(const char* name, Stack& stack);

// For a table of Python's answers.
std::string key_from(std::initializer_list<at::IntArrayRef> lists);

struct Plan;

struct Buffers {
  at::Tensor output, workspace;
};

bool is_torchs(const Plan& plan);
// A defined `output` is kept.
Buffers allocate(const Plan& plan, c10::Device device, const at::Tensor& output = {});
void replay(const Plan& plan, Arguments arguments, const Buffers& buffers);

// Asks a `_plan_` op, whose first argument is a tensor, once for each combination of metadata.
class Planner {
 public:
  // Scalar arguments, whose positions are the bits of `scalars`, reach kernels at run time. Other numbers shape a plan.
  Planner(std::string op, uint64_t scalars);
  ~Planner();
  std::shared_ptr<const Plan> plan_for(Arguments arguments);
  void forget();

 private:
  struct Cache;
  std::string op_;
  uint64_t scalars_;
  std::unique_ptr<Cache> cache_;
};

}  // namespace torch_mma
