// Shared memory, the checks on every access, and cp.async.
#include <sys/mman.h>

#include "machine.h"

extern "C" size_t emulator_find_tensor(const char* address, const char** start);

namespace torch_mma::emulator {
namespace {

// Each block's shared memory lies at the start of a window, whose other pages fault. That catches plain pointers.
constexpr size_t kWindowBytes = 1 << 24, kPageBytes = 4096;
char* const windows = static_cast<char*>(
    mmap(nullptr, (kMaxCluster + 1) * kWindowBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

size_t mapped_bytes() { return (launch.shared_bytes + kPageBytes - 1) / kPageBytes * kPageBytes; }

bool near_shared(const void* pointer) { return Extent{windows, (kMaxCluster + 1) * kWindowBytes}.holds(pointer, 1); }

void check_alignment(const void* pointer, u32 alignment, const char* space) {
  const u32 excess = reinterpret_cast<size_t>(pointer) & (alignment - 1);
  if (excess) fail("misaligned %s access: %u bytes past a multiple of %u", space, excess, alignment);
}

}  // namespace

char* fresh_shared_memory(u32 rank) {
  static size_t mapped[kMaxCluster];
  char* shared = windows + (rank + 1) * kWindowBytes;
  if (mapped[rank] != mapped_bytes()) {
    mprotect(shared, mapped[rank], PROT_NONE);
    mprotect(shared, mapped[rank] = mapped_bytes(), PROT_READ | PROT_WRITE);
  }
  return static_cast<char*>(memset(shared, kGarbage, mapped[rank]));
}

void check_shared_margin() {
  for (size_t i = launch.shared_bytes; i < mapped_bytes(); i++) {
    if (u8(shared_memory()[i]) == kGarbage) continue;
    fail("out-of-bounds shared access: the block wrote byte %zu of %u", i, launch.shared_bytes);
  }
}

char* shared_memory() { return self->block->shared; }

u32 shared_offset(const void* pointer, size_t bytes, u32 alignment) {
  const ptrdiff_t offset = static_cast<const char*>(pointer) - shared_memory();
  if (!Extent{shared_memory(), launch.shared_bytes}.holds(pointer, bytes)) {
    fail("out-of-bounds shared access: %zu bytes at byte %td of %u", bytes, offset, launch.shared_bytes);
  }
  check_alignment(pointer, alignment, "shared");
  return offset;
}

// As on the chip, the high bits name the block.
u32 shared_address(const void* pointer, u32 rank) {
  if (!near_shared(pointer)) fail("the shared address of something that is not in shared memory");
  return (rank << 24) + kSharedBase + (static_cast<const char*>(pointer) - shared_memory());
}

Block& living_block(u32 rank) {
  if (rank >= launch.cluster) fail("remote access to rank %u in a cluster of %u", rank, launch.cluster);
  Block& block = cluster.blocks[rank];
  if (!block.live_warps) fail("remote access to block %u, which has exited", block.index);
  return block;
}

void* twin(const void* pointer, u32 bytes, u32 rank) {
  return living_block(rank).shared + shared_offset(pointer, bytes, bytes);
}

static void check_bounds(const void* pointer, size_t bytes) {
  for (const Extent& tensor : launch.tensors) {
    if (tensor.holds(pointer, bytes)) return;
  }
  Extent tensor = {};
  tensor.bytes = emulator_find_tensor(static_cast<const char*>(pointer), &tensor.start);
  if (!tensor.holds(pointer, bytes)) {
    fail("out-of-bounds global access: %zu bytes at byte %td of the nearest tensor that torch allocated, which has %zu",
         bytes, static_cast<const char*>(pointer) - tensor.start, tensor.bytes);
  }
  launch.tensors.push_back(tensor);
}

void check_tensor(const void* pointer, size_t bytes) {
  if (!self->awaited_previous_kernel) fail("global access before await_previous_kernel");
  check_bounds(pointer, bytes);
}

void check_settled(const void* pointer, u32 bytes) {
  check_bounds(pointer, bytes);
  check_alignment(pointer, bytes, "global");
}

void check_global(const void* pointer, u32 bytes) {
  check_tensor(pointer, bytes);
  check_alignment(pointer, bytes, "global");
}

void check_access(const void* pointer, u32 bytes) {
  if (near_shared(pointer)) {
    shared_offset(pointer, bytes, bytes);
  } else {
    check_global(pointer, bytes);
  }
}

// The target holds garbage until the copy is waited for, so reading it too late is as wrong as too early.
void cp_async(void* target, const void* source, u32 bytes, u32 valid_bytes) {
  if (valid_bytes > bytes) fail("cp.async of %u bytes reads %d", bytes, int(valid_bytes));
  shared_offset(target, bytes, bytes);
  check_alignment(source, bytes, "global");
  if (valid_bytes) check_tensor(source, valid_bytes);
  memset(target, kGarbage, bytes);
  self->copies.work.push_back({target, source, bytes, valid_bytes, self->copies_issued++});
}

void finish_copies(Thread& thread, u64 issued) {
  size_t count = 0;
  for (const Copy& copy : thread.copies.work) {
    if (copy.number >= issued) break;
    memset(copy.target, 0, copy.bytes);
    memcpy(copy.target, copy.source, copy.valid_bytes);
    count++;
  }
  thread.copies.drop(count);
}

void cp_async_commit() { self->copies.commit(); }

void cp_async_wait(u32 pending) {
  if (const size_t due = self->copies.due(pending)) finish_copies(*self, self->copies.work[due - 1].number + 1);
}

}  // namespace torch_mma::emulator
