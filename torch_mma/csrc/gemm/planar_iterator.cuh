// Reads complex fragments from planes that lie a fixed distance apart, through an iterator over one real plane.
#pragma once

#include <primitives/base.cuh>

namespace torch_mma {

template <class RealFragment, int kPlanes>
struct PlanarFragment {
  RealFragment plane[kPlanes];

  TORCH_MMA_DEVICE RealFragment& real() { return plane[0]; }
  TORCH_MMA_DEVICE RealFragment& imag() {
    static_assert(kPlanes > 1, "a real fragment has no imaginary half");
    return plane[1];
  }
};

// Real needs a Fragment type and the members that are passed on below. kPlanes is 1 for real operands, and 3 for
// Gauss's, whose third plane lies as far again.
template <class Real, int kPlanes = 2>
class PlanarIterator {
 public:
  using Fragment = PlanarFragment<typename Real::Fragment, kPlanes>;

  // All offsets are counted in elements.
  TORCH_MMA_DEVICE PlanarIterator(const Real& real, int imaginary_offset)
      : real_(real), imaginary_offset_(imaginary_offset) {}

  // Negative counts move backwards.
  TORCH_MMA_DEVICE void move_elements(int elements) { real_.move_elements(elements); }
  TORCH_MMA_DEVICE void move_tiles(int along_rows, int along_k) { real_.move_tiles(along_rows, along_k); }
  TORCH_MMA_DEVICE void set_k_group(int k_group) { real_.set_k_group(k_group); }

  // The imaginary plane is then read as the real one, and the real as the imaginary.
  TORCH_MMA_DEVICE void swap_planes() {
    real_.move_elements(imaginary_offset_);
    imaginary_offset_ = -imaginary_offset_;
  }

  TORCH_MMA_DEVICE void load(Fragment& fragment, int element_offset = 0) const {
#pragma unroll
    for (int p = 0; p < kPlanes; p++) real_.load(fragment.plane[p], element_offset + p * imaginary_offset_);
  }

  TORCH_MMA_DEVICE void load_tile(Fragment& fragment, int along_rows, int along_k, int element_offset = 0) const {
    PlanarIterator moved = *this;
    moved.move_tiles(along_rows, along_k);
    moved.load(fragment, element_offset);
  }

 private:
  Real real_;
  int imaginary_offset_;
};

}  // namespace torch_mma
