// Runs a grid one cluster at a time, with a fiber for each thread.
//
// A warp runs as far as it can before the next one starts, so a missing barrier shows as a read of
// poisoned shared memory in at least one of the orders. The C++ library is left out: it would take
// seconds to compile, and a sixth of each kernel's time to link.
#include "scheduler.h"

#include <stdio.h>
#include <string.h>
#include <sys/mman.h>

// The linker marks the ends of the section; this byte makes sure that there is one.
__attribute__((section("block_shared"), used)) static char section_anchor;
extern "C" __attribute__((visibility("hidden"))) char __start_block_shared[], __stop_block_shared[];

#if defined(__x86_64__) && !defined(EMULATOR_PORTABLE)
// swapcontext makes a system call on each switch, and is 30 times slower than this.
struct Context { void** stack; };
extern "C" void switch_context(Context* from, Context* to);
asm(R"(.text
.hidden switch_context
.globl switch_context
switch_context:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov (%rsi), %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  pop %rax
  jmp *%rax
)");
static void start_context(Context* context, char* stack, size_t size, void (*entry)()) {
  void** top = reinterpret_cast<void**>(stack + size);
  top[-2] = reinterpret_cast<void*>(entry);
  context->stack = top - 8;
}
#else
#include <ucontext.h>
using Context = ucontext_t;
static void switch_context(Context* from, Context* to) { swapcontext(from, to); }
static void start_context(Context* context, char* stack, size_t size, void (*entry)()) {
  getcontext(context);
  context->uc_stack = {stack, 0, size};
  makecontext(context, entry, 0);
}
#endif

namespace emulator {

struct Range { uintptr_t begin, end; };
enum Order { kRising, kFalling, kShuffled };
struct Launch {
  void (*entry)(void**);
  void** arguments;
  Index grid, block;
  unsigned cluster, dynamic_shared_bytes, order, range_count;
  const Range* ranges;
};

Position current;

namespace {

constexpr int kWarp = 32;
// Not a power of two, so that the stacks' tops fall in different cache sets.
constexpr size_t kStackBytes = (256 << 10) + 4096 + 192;
constexpr int kPoison = 0xff;  // NaN in every floating-point type.

enum State { kReady, kExchanging, kAskingMask, kAtBlockBarrier, kAtClusterBarrier, kDone };
struct Thread {
  Context context;
  State state;
  Index index;
  unsigned lane, mask, source, arrivals;
  uint64_t value, received;
};
template <class T>
struct Span {
  T* data;
  size_t size;
  T* begin() const { return data; }
  T* end() const { return data + size; }
};
struct Block {
  Index index;
  Span<Thread> threads;
  char* parked_shared;
};

const Launch* launch;
Span<Block> blocks;
Block* resident;
Thread* running;
Context scheduler;
char* stacks;
size_t stacks_size;
alignas(1024) char dynamic_memory[256 << 10];
char failure[160];
Span<int> lane_order, warp_order, block_order;
char* unused;

// Room in the launch's own mapping, after the stacks.
template <class T>
Span<T> take(size_t count) {
  T* data = reinterpret_cast<T*>(unused);
  unused += (count * sizeof(T) + 63) / 64 * 64;
  return {data, count};
}

size_t shared_size() { return __stop_block_shared - __start_block_shared; }

void wait_as(State state) {
  running->state = state;
  switch_context(&running->context, &scheduler);
}

void fail(const char* what) {
  snprintf(failure, sizeof failure, "%s, in thread %u of block %u", what, current.thread.x,
           current.block.x);
  wait_as(kDone);
}

void thread_main() {
  launch->entry(launch->arguments);
  wait_as(kDone);
}

Span<int> ordered(size_t count) {
  Span<int> order = take<int>(count);
  uint64_t random = count;
  for (size_t i = 0; i < count; ++i) {
    random = random * 6364136223846793005 + 1442695040888963407;
    size_t place = launch->order == kShuffled ? (random >> 32) % (i + 1) : i;
    order.data[i] = order.data[place];
    order.data[place] = launch->order == kFalling ? count - 1 - i : i;
  }
  return order;
}

Index unflatten(size_t flat, Index size) {
  return {unsigned(flat % size.x), unsigned(flat / size.x % size.y), unsigned(flat / size.x / size.y)};
}

bool release_warp(Thread* lanes, int count) {
  unsigned exchanging = 0, asking = 0, alive = 0;
  for (int i = 0; i < count; ++i) {
    exchanging |= unsigned(lanes[i].state == kExchanging) << i;
    asking |= unsigned(lanes[i].state == kAskingMask) << i;
    alive |= unsigned(lanes[i].state != kDone) << i;
  }
  bool released = false;
  for (Thread* t = lanes; t < lanes + count; ++t) {
    if (t->state == kAskingMask) {
      t->received = asking;
    } else if (t->state == kExchanging && !(t->mask & alive & ~exchanging)) {
      t->received = exchanging >> t->source & 1 ? lanes[t->source].value : ~uint64_t{0};
    } else {
      continue;
    }
    t->state = kReady;
    released = true;
  }
  return released;
}

void run_warp(Thread* lanes, int count) {
  do {
    for (int lane : lane_order) {
      if (lane >= count || lanes[lane].state != kReady || *failure) continue;
      running = &lanes[lane];
      current.thread = running->index;
      switch_context(&scheduler, &running->context);
    }
  } while (!*failure && release_warp(lanes, count));
}

bool all_done(const Block& block) {
  for (Thread& t : block.threads)
    if (t.state != kDone) return false;
  return true;
}

bool release_block(Block& block) {
  for (Thread& t : block.threads)
    if (t.state != kDone && t.state != kAtBlockBarrier) return false;
  for (Thread& t : block.threads)
    if (t.state == kAtBlockBarrier) t.state = kReady;
  return !all_done(block);
}

void run_block(Block& block) {
  resident = &block;
  current.block = block.index;
  memcpy(__start_block_shared, block.parked_shared, shared_size());
  do {
    for (int warp : warp_order) {
      int rest = block.threads.size - warp * kWarp;
      run_warp(block.threads.data + warp * kWarp, rest < kWarp ? rest : kWarp);
    }
  } while (!*failure && release_block(block));
  memcpy(block.parked_shared, __start_block_shared, shared_size());
}

bool release_cluster() {
  unsigned completed = ~0u;
  for (Block& block : blocks)
    for (Thread& t : block.threads)
      if (t.state != kDone && t.arrivals < completed) completed = t.arrivals;
  bool released = false;
  for (Block& block : blocks)
    for (Thread& t : block.threads)
      if (t.state == kAtClusterBarrier && t.arrivals <= completed) t.state = kReady, released = true;
  return released;
}

void run_cluster(size_t first_block) {
  char* stack = stacks;
  memset(dynamic_memory, kPoison, launch->dynamic_shared_bytes);
  for (Block& block : blocks) {
    block.index = unflatten(first_block++, launch->grid);
    memset(block.parked_shared, kPoison, shared_size());
    for (Thread& t : block.threads) {
      t.state = kReady;
      t.arrivals = 0;
      start_context(&t.context, stack, kStackBytes, thread_main);
      stack += kStackBytes;
    }
  }
  do {
    for (int rank : block_order) run_block(blocks.data[rank]);
  } while (!*failure && release_cluster());
  for (Block& block : blocks)
    if (!*failure && !all_done(block))
      snprintf(failure, sizeof failure, "threads of block %u wait for ever", block.index.x);
}

bool within(uintptr_t address, size_t size, const void* begin, size_t length) {
  return address >= uintptr_t(begin) && address + size <= uintptr_t(begin) + length;
}

void check_access(uintptr_t address, size_t size) {
  if (within(address, size, stacks, stacks_size)) return;
  if (within(address, size, &current, sizeof current)) return;
  bool allowed = within(address, size, __start_block_shared, shared_size()) ||
                 within(address, size, dynamic_memory, launch->dynamic_shared_bytes);
  for (const Range* r = launch->ranges; !allowed && r < launch->ranges + launch->range_count; ++r)
    allowed = address >= r->begin && address + size <= r->end;
  for (size_t rank = 0; !allowed && rank < blocks.size; ++rank)
    allowed = within(address, size, blocks.data[rank].parked_shared, shared_size());
  if (!allowed) fail("out-of-bounds access");
  if (size <= 16 && !(size & (size - 1)) && address % size) fail("misaligned access");
}

}  // namespace

int lane() { return running->lane; }
void block_barrier() { wait_as(kAtBlockBarrier); }
void cluster_arrive() { ++running->arrivals; }
void cluster_wait() { wait_as(kAtClusterBarrier); }
void* dynamic_shared() { return dynamic_memory; }

uint64_t exchange(unsigned mask, uint64_t value, int source) {
  running->mask = mask, running->value = value, running->source = source;
  wait_as(kExchanging);
  return running->received;
}

unsigned active_lanes() {
  wait_as(kAskingMask);
  return running->received;
}

void* in_block(const void* address, unsigned rank) {
  if (rank >= blocks.size) fail("read from a block outside the cluster");
  Block& block = blocks.data[rank];
  if (all_done(block)) fail("read from a block that has exited");
  char* base = &block == resident ? __start_block_shared : block.parked_shared;
  return base + (static_cast<const char*>(address) - __start_block_shared);
}

// Returns an empty string, or what went wrong.
extern "C" EMULATOR_EXPORT const char* run_grid(const Launch* wanted) {
  launch = wanted;
  *failure = 0;
  size_t threads = size_t(launch->block.x) * launch->block.y * launch->block.z;
  size_t clusters = size_t(launch->grid.x) * launch->grid.y * launch->grid.z / launch->cluster;
  if (launch->dynamic_shared_bytes > sizeof dynamic_memory) return "too much shared memory";
  stacks_size = threads * launch->cluster * kStackBytes;
  // More than all that is taken below. Pages that stay untouched cost nothing.
  size_t size = stacks_size + launch->cluster * (shared_size() + (1 << 20)) + clusters * sizeof(int);
  stacks = static_cast<char*>(mmap(nullptr, size, PROT_READ | PROT_WRITE,
                                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  if (stacks == MAP_FAILED) return "no memory for the threads' stacks";
  madvise(stacks, size, MADV_NOHUGEPAGE);
  unused = stacks + stacks_size;
  current.block_size = launch->block, current.grid_size = launch->grid;
  blocks = take<Block>(launch->cluster);
  for (Block& block : blocks) {
    block = {{}, take<Thread>(threads), take<char>(shared_size()).data};
    Thread* t = block.threads.data;
    for (size_t i = 0; i < threads; ++i) t[i].index = unflatten(i, launch->block), t[i].lane = i % kWarp;
  }
  lane_order = ordered(kWarp), warp_order = ordered((threads + kWarp - 1) / kWarp);
  block_order = ordered(launch->cluster);
  for (int cluster : ordered(clusters))
    if (!*failure) run_cluster(size_t(cluster) * launch->cluster);
  munmap(stacks, size);
  return failure;
}

// A checked build is compiled with the sanitizers' instrumentation, which calls these.
#define CHECK_SIZE(n)                                                                \
  extern "C" void __asan_load##n##_noabort(uintptr_t at) { check_access(at, n); }  \
  extern "C" void __asan_store##n##_noabort(uintptr_t at) { check_access(at, n); }
CHECK_SIZE(1) CHECK_SIZE(2) CHECK_SIZE(4) CHECK_SIZE(8) CHECK_SIZE(16)
extern "C" void __asan_loadN_noabort(uintptr_t at, size_t size) { check_access(at, size); }
extern "C" void __asan_storeN_noabort(uintptr_t at, size_t size) { check_access(at, size); }
extern "C" void __asan_handle_no_return() {}
extern "C" void __ubsan_handle_out_of_bounds(void*, void*) { fail("out-of-bounds array index"); }

}  // namespace emulator
