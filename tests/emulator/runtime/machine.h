// The state of the one cluster that is running, and what the instructions are built from.
#pragma once

#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include <ptx/barrier.cuh>
#include <ptx/io.cuh>
#include <ptx/mma.cuh>
#include <ptx/number.cuh>
#include <ptx/tma.cuh>
#include <ptx/warp.cuh>
#include <ptx/wgmma.cuh>

namespace torch_mma::emulator {

constexpr int kGarbage = 0xFF;  // bytes of it are a NaN in every float type
constexpr u32 kMaxThreads = 1024, kMaxCluster = 8, kNamedBarriers = 16, kWarpgroupThreads = 128;
constexpr u32 kSharedBase = 1024;  // the address of a block's first byte: the driver keeps those below

// A thread's asynchronous work of one kind, in committed groups. None of it happens until it is waited for.
template <class Work>
struct Groups {
  std::vector<Work> work;
  std::vector<size_t> ends;

  void commit() { ends.push_back(work.size()); }
  // How much of `work` must be done to leave at most `pending` groups.
  size_t due(u32 pending) const { return ends.size() > pending ? ends[ends.size() - pending - 1] : 0; }
  void drop(size_t count) {
    work.erase(work.begin(), work.begin() + count);
    for (size_t& end : ends) end -= std::min(end, count);
    while (!ends.empty() && ends[0] == 0) ends.erase(ends.begin());
  }
};

struct Copy {
  void* target;
  const void* source;
  u32 bytes, valid_bytes;
  u64 number;  // among the thread's copies
};

struct NamedBarrier {
  u32 arrived, expected, generation;
};

struct Mbarrier {
  int arrivals, missing_arrivals, missing_bytes;
  u32 parity, changes;
  std::deque<std::function<void()>> in_flight;  // work that signals this barrier, done when a thread waits here
};

struct Block {
  u32 index, rank, live_warps;
  char* shared;
  NamedBarrier named[kNamedBarriers + kMaxThreads / kWarpgroupThreads];  // then one for each warpgroup
  std::map<u32, Mbarrier> mbarriers;                                     // by offset
  u32 true_votes[2];  // 1 + the last even, and odd, generation of sync_block in which a thread voted true
};

// Does a warp-wide instruction, given the operands of each lane: null for one that takes no part.
using Collective = void (*)(void* const* operands);

struct Warp {
  u32 live, gathered;  // masks of lanes
  Collective collective[kWarpSize];
  u32 mask[kWarpSize], releases[kWarpSize];
  void* operands[kWarpSize];
};

struct Thread {
  void* stack_pointer;
  const u32* watched;  // the thread cannot run while this equals `seen`
  u32 seen, index;
  bool polling, awaited_previous_kernel;
  const char* waits_for;
  Block* block;
  Warp* warp;
  u64 copies_issued;
  Groups<Copy> copies;
  Groups<Wgmma> products;
  Groups<std::function<void()>> stores;
};

struct Extent {
  const char* start;
  size_t bytes;
  bool holds(const void* pointer, size_t count) const {
    const size_t offset = static_cast<const char*>(pointer) - start;
    return offset <= bytes && count <= bytes - offset;
  }
};

struct Launch {
  const Kernel* kernel;
  const void* parameters;
  u32 blocks, threads, shared_bytes, cluster;
  std::vector<Extent> tensors;  // those touched so far
};

struct Cluster {
  std::vector<Block> blocks;
  std::vector<Warp> warps;
  std::vector<Thread> threads;
  u32 live_threads, arrived, generation;
  u32 idle_rounds;  // times that only polling threads could run since an mbarrier changed
};

inline Launch launch;
inline Cluster cluster;
inline Thread* self;
inline std::string error;

// threads.cpp
void run_cluster(u32 first_block);  // sets `error` if it fails
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
// Runs other threads until `word` changes. A polling thread also wakes when no other can run.
void await_change(const u32& word, const char* what, bool polling = false);
inline u32 lane() { return self->index % kWarpSize; }

// warp.cpp: waits for the living lanes of `mask` to make the same call, which one of them then does for all.
void gather(const char* name, u32 mask, void* operands, Collective collective);
void try_collective(Warp& warp, u32 lane);

// barrier.cpp
Mbarrier& find_mbarrier(const u64* barrier, u32 rank);
void update(Mbarrier& barrier, int arrivals, int bytes);
void signal_later(Mbarrier& barrier, std::function<void()> work);
void sync_warpgroup();
void release_if_complete(NamedBarrier& barrier);
void release_cluster_if_complete();

// memory.cpp
char* fresh_shared_memory(u32 rank);
void check_shared_margin();
u32 shared_offset(const void* pointer, size_t bytes, u32 alignment);
Block& living_block(u32 rank);
void check_tensor(const void* pointer, size_t bytes);
void finish_copies(Thread& thread, u64 issued);  // the first `issued` of all its cp.async copies

// The 128-byte swizzle, which acts on the bits of a shared address.
inline u32 swizzle(u32 offset) { return offset ^ (offset >> 3 & 0x70); }

}  // namespace torch_mma::emulator
