// Instructions that the lanes of a warp execute together.
#include "machine.h"

namespace torch_mma::emulator {

void try_collective(Warp& warp, u32 lane) {
  const u32 members = warp.mask[lane] & warp.live;
  if (members & ~warp.gathered) return;
  void* operands[kWarpSize] = {};
  for (u32 other = 0; other < kWarpSize; other++) {
    if (!(members >> other & 1)) continue;
    if (warp.mask[other] != warp.mask[lane] || warp.collective[other] != warp.collective[lane]) return;
    operands[other] = warp.operands[other];
  }
  warp.collective[lane](operands);
  warp.gathered &= ~members;
  for (u32 other = 0; other < kWarpSize; other++) warp.releases[other] += members >> other & 1;
}

void gather(const char* name, u32 mask, void* operands, Collective collective) {
  Warp& warp = *self->warp;
  const u32 own = lane();
  if (!(mask >> own & 1)) fail("%s with the mask %#x, which leaves out this lane", name, mask);
  warp.collective[own] = collective;
  warp.mask[own] = mask;
  warp.operands[own] = operands;
  warp.gathered |= 1u << own;
  try_collective(warp, own);
  if (warp.gathered >> own & 1) await_change(warp.releases[own], name);
}

void sync_warp(u32 mask) {
  gather("sync_warp", mask, nullptr, [](void* const*) {});
}

u32 shuffle(u32 value, u32 lane, u32 mask) {
  struct Shuffle {
    u32 value, source, result;
  } own{value, lane % kWarpSize};
  gather("a shuffle", mask, &own, [](void* const* operands) {
    const auto lanes = reinterpret_cast<Shuffle* const*>(operands);
    for (int i = 0; i < kWarpSize; i++) {
      if (!lanes[i]) continue;
      const Shuffle* source = lanes[lanes[i]->source];
      lanes[i]->result = source ? source->value : 0xFFBADBAD;  // a NaN, and no integer reduction's identity
    }
  });
  return own.result;
}

u32 redux(ptx::Redux op, i64 value, u32 mask) {
  struct Term {
    ptx::Redux op;
    i64 value;
  } own{op, value};
  gather("redux", mask, &own, [](void* const* operands) {
    const auto lanes = reinterpret_cast<Term* const*>(operands);
    Term* total = nullptr;
    for (int i = 0; i < kWarpSize; i++) {
      if (!lanes[i]) continue;
      if (total) {
        const i64 a = total->value, b = lanes[i]->value;
        const i64 by_op[] = {a + b, smaller(a, b), larger(a, b), a & b, a | b, a ^ b};
        lanes[i]->value = by_op[int(total->op)];
      }
      total = lanes[i];
    }
    for (int i = 0; i < kWarpSize; i++) {
      if (lanes[i]) lanes[i]->value = total->value;
    }
  });
  return own.value;
}

}  // namespace torch_mma::emulator
