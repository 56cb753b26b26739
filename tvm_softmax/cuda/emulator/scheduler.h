// What a running thread can ask of the scheduler.
#pragma once
#include <cstdint>

#define EMULATOR_EXPORT __attribute__((visibility("default")))

namespace emulator {

struct Index { unsigned x, y, z; };
struct Position { Index thread, block, block_size, grid_size; };
extern Position current;

int lane();
void block_barrier();
// Waits for the lanes in `mask`, and returns what lane `source` passed as `value`.
uint64_t exchange(unsigned mask, uint64_t value, int source);
unsigned active_lanes();
void cluster_arrive();
void cluster_wait();
// An address in shared memory, as block `rank` of the cluster has it.
void* in_block(const void* address, unsigned rank);
void* dynamic_shared();

}  // namespace emulator
