// Threads as fibers. A warp runs as far as it can before the next gets a turn, so a missing barrier shows.
#include <dlfcn.h>
#include <execinfo.h>
#include <sys/mman.h>

#include <cstdarg>

#include "machine.h"

// Saves the registers that the x86-64 ABI has callees keep, and goes on from another stack.
extern "C" __attribute__((visibility("hidden"))) void switch_stack(void** save, void* resume);
asm(R"(
  .pushsection .text
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
  .popsection
)");

namespace torch_mma::emulator {
namespace {

constexpr size_t kStackBytes = 257 * 1024 + 64;  // not a round figure, or all stacks would share a few cache sets
constexpr u32 kMaxIdleRounds = 2000;
constexpr size_t kMaxReportedPlaces = 6;

void* host_stack;
bool backwards;  // every other cluster takes its threads last to first
bool deadlocked;
std::map<std::string, std::string> first_thread_at;  // in a deadlock, by the addresses of its calls

// The calls that led here within the kernel, as arguments for addr2line.
std::string calls() {
  Dl_info kernel, caller;
  dladdr(launch.kernel, &kernel);
  std::string arguments = std::string("-e '") + kernel.dli_fname + "' 0";
  void* frames[64];
  for (int i = 0, count = backtrace(frames, 64); i < count; i++) {
    if (!dladdr(frames[i], &caller) || caller.dli_fbase != kernel.dli_fbase) continue;
    char address[32];
    snprintf(address, sizeof(address), " %tx",
             static_cast<char*>(frames[i]) - static_cast<char*>(kernel.dli_fbase) - 1);
    arguments += address;
  }
  return arguments;
}

std::string source_lines(const std::string& calls) {
  std::string lines;
  FILE* output = popen(("addr2line -i " + calls).c_str(), "r");
  for (char line[1024]; fscanf(output, "%1023[^\n] ", line) == 1;) {
    if (line[0] == '/' && !strstr(line, "/emulator/ptx/") && !strstr(line, "<stdin>"))
      lines += "\n    at " + std::string(line);
  }
  pclose(output);
  return lines;
}

std::string thread_name() {
  return "block " + std::to_string(self->block->index) + ", thread " + std::to_string(self->index);
}

void switch_to(Thread* next) {
  Thread* previous = self;
  self = next;
  if (next != previous) switch_stack(&previous->stack_pointer, next->stack_pointer);
}

[[noreturn]] void return_to_host() {
  switch_stack(&self->stack_pointer, host_stack);
  __builtin_unreachable();
}

// A thread that can run: of this warp if possible, else of the nearest warp after it.
Thread* next_thread() {
  const u32 warps = cluster.warps.size(), first = lane();
  u32 warp = self->warp - cluster.warps.data();
  for (u32 turn = 0; turn < warps; turn++, warp = (warp + (backwards ? warps - 1 : 1)) % warps) {
    const u32 candidates = cluster.warps[warp].live & ~cluster.warps[warp].gathered;
    for (u32 step = 0; candidates && step < kWarpSize; step++) {
      const u32 lane = (backwards ? (turn ? -1 : first) - step : (turn ? 0 : first) + step) % kWarpSize;
      Thread& thread = cluster.threads[warp * kWarpSize + lane];
      if (candidates >> lane & 1 && (!thread.watched || *thread.watched != thread.seen)) return &thread;
    }
  }
  return nullptr;
}

void yield() {
  Thread* next = next_thread();
  if (!next && cluster.idle_rounds++ < kMaxIdleRounds) {
    for (Thread& thread : cluster.threads) {
      if (thread.polling) thread.watched = nullptr;
    }
    next = next_thread();
  }
  if (next) return switch_to(next);
  deadlocked = cluster.live_threads > 0;
  switch_stack(&self->stack_pointer, host_stack);
}

void exit_thread() {
  if (!self->stores.work.empty()) fail("the thread exits without waiting for its TMA stores");
  Warp& warp = *self->warp;
  Block& block = *self->block;
  warp.live &= ~(1u << lane());
  for (u32 lane = 0; warp.gathered && lane < kWarpSize; lane++) {
    if (warp.gathered >> lane & 1) try_collective(warp, lane);
  }
  if (!warp.live && --block.live_warps == 0) {
    check_shared_margin();
    for (const auto& [offset, barrier] : block.mbarriers) {
      if (!barrier.in_flight.empty()) fail("the block exits with copies in flight to the mbarrier at byte %u", offset);
    }
  }
  release_if_complete(block.named[0]);
  cluster.live_threads--;
  release_cluster_if_complete();
}

void run_thread() {
  launch.kernel->run(launch.parameters);
  exit_thread();
  yield();
}

// What switch_stack pops to enter run_thread, whose own return address is null to end backtraces.
void* fresh_stack(u32 number) {
  static char* const stacks =
      static_cast<char*>(mmap(nullptr, kMaxCluster * kMaxThreads * kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0));
  void** frame = reinterpret_cast<void**>(stacks + (number + 1) * kStackBytes) - 8;
  frame[6] = reinterpret_cast<void*>(run_thread);
  frame[7] = nullptr;
  return frame;
}

// Resumes each waiting thread just to learn where it stands.
void report_deadlock() {
  first_thread_at.clear();
  for (Thread& thread : cluster.threads) {
    if (!thread.waits_for || first_thread_at.size() == kMaxReportedPlaces) continue;
    self = &thread;
    switch_stack(&host_stack, thread.stack_pointer);
  }
  error = "deadlock";
  for (const auto& [calls, thread] : first_thread_at) error += "\n  " + thread + source_lines(calls);
}

}  // namespace

void fail(const char* format, ...) {
  char message[512];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof(message), format, arguments);
  va_end(arguments);
  error = message + ("\n  " + thread_name()) + source_lines(calls());
  return_to_host();
}

void await_change(const u32& word, const char* what, bool polling) {
  self->watched = &word;
  self->seen = word;
  self->waits_for = what;
  self->polling = polling;
  yield();
  if (deadlocked) {
    first_thread_at.emplace(calls(), thread_name() + " waits for " + what);
    return_to_host();
  }
  self->waits_for = nullptr;
  self->polling = false;
}

void run_cluster(u32 first_block) {
  const u32 warps = (launch.threads + kWarpSize - 1) / kWarpSize;
  cluster.blocks.assign(launch.cluster, {});
  cluster.warps.assign(launch.cluster * warps, {});
  cluster.threads.assign(launch.cluster * warps * kWarpSize, {});
  cluster.live_threads = launch.cluster * launch.threads;
  cluster.arrived = cluster.idle_rounds = 0;
  backwards = first_block / launch.cluster % 2;
  deadlocked = false;
  for (u32 rank = 0; rank < launch.cluster; rank++) {
    cluster.blocks[rank] = {first_block + rank, rank, warps, fresh_shared_memory(rank)};
    for (u32 index = 0; index < launch.threads; index++) {
      const u32 number = rank * warps * kWarpSize + index;
      self = &cluster.threads[number];
      self->stack_pointer = fresh_stack(number);
      self->index = index;
      self->block = &cluster.blocks[rank];
      self->warp = &cluster.warps[number / kWarpSize];
      self->warp->live |= 1u << lane();
    }
  }
  if (!backwards) self = &cluster.threads[0];
  switch_stack(&host_stack, self->stack_pointer);
  if (deadlocked) report_deadlock();
}

int thread_index() { return self->index; }
u32 block_index() { return self->block->index; }
u32 block_count() { return launch.blocks; }
u32 cluster_rank() { return self->block->rank; }
void await_previous_kernel() { self->awaited_previous_kernel = true; }

}  // namespace torch_mma::emulator
