// Runs a grid, one threadgroup at a time, with a fibre for each thread.
//
// A SIMD group's lanes and the scheduler form a ring. Each lane runs to its next SIMD operation,
// barrier or return and passes on; the scheduler checks that all stopped at the same site, does the
// operation and goes round again. One group runs all the way to a threadgroup barrier before the
// next starts, which is the schedule most likely to expose a missing barrier.

#include "abi.h"
#include "collectives.h"
#include "races.h"

using namespace emu;

extern "C" {
State emu_state;
Region emu_regions[kRegions];
void emu_kernel(u64 site);
}

namespace {

// The layouts of Launch and Report are repeated in launch.py and faults.py.
struct Launch {
  u64 grid[3], threadgroup[3], seed;
  char* stacks;
  u64 stack_size;
  u64 first_output, first_threadgroup, count;
  struct {
    u64 start, size;
    char* data;
  } regions[];
};

struct Report {
  u64 kind, site, address, size, alignment, other_site, thread, other_thread, group[3];
};

State& state = emu_state;
Fibre scheduler, fibres[kMaxThreads];
Report* report;
u64 random_state;
Order accesses;
u64 first_threadgroup_region;

u32 random_below(u32 bound) {
  u64 z = random_state += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return (z >> 32) * bound >> 32;
}

u32 smaller(u32 a, u32 b) { return a < b ? a : b; }
Op op_of(u64 site) { return Op(site >> kOpShift & 15); }
u32 detail_of(u64 site) { return site >> kNumberShift & 15; }

[[noreturn]] void thread_main(Fibre* self) {
  state.current = self;
  emu_kernel(0);
  state.sites[self->lane] = kReturn;
  pass_on(self);
  __builtin_unreachable();
}

bool fail(Kind kind, u64 site, u32 thread, u64 other_site = 0, u32 other_thread = 0) {
  *report = {kind, site, 0, 0, 0, other_site, thread, other_thread, {}};
  return false;
}

// Lanes go up or down from a random one, so none can rely on a neighbour having run first.
void form_ring(Fibre* first, u32 lanes) {
  const u32 step = random_below(2) ? 1 : lanes - 1;
  Fibre* last = &scheduler;
  for (u32 i = 0, lane = random_below(lanes); i < lanes; ++i) {
    last = last->next = first + lane;
    lane += step;
    if (lane >= lanes) lane -= lanes;
  }
  last->next = &scheduler;
}

// Runs one SIMD group to a threadgroup barrier or its end, and leaves that site in `site`.
bool run_simdgroup(u32 first, u32 lanes, u64& site) {
  form_ring(fibres + first, lanes);
  for (;;) {
    pass_on(&scheduler);
    if (report->kind) return false;
    site = state.sites[0];
    u64 differences = 0;
    for (u32 i = 0; i < lanes; ++i) differences |= state.sites[i] ^ site;
    if (differences) {
      u32 i = 0;
      while (state.sites[i] == site) ++i;
      return fail(kLanesDiverge, site, first, state.sites[i], first + i);
    }
    const Op op = op_of(site);
    if (op == kReturn || op == kThreadgroupBarrier) return true;
    if (op == kMatrix && lanes < kLanes) return fail(kPartialMatrix, site, first);
    if (op == kSimdBarrier) accesses.simdgroup_barrier(detail_of(site), first / kLanes);
    else collective(state, op, Number(detail_of(site)), lanes);
  }
}

u32 start_threads(const Launch& launch) {
  u32 count = 0;
  for (u32 z = 0; z < state.size[2]; ++z)
    for (u32 y = 0; y < state.size[1]; ++y)
      for (u32 x = 0; x < state.size[0]; ++x, ++count) {
        const u32 lane = count % kLanes;
        const u32 row = (lane >> 2 & 4) | (lane >> 1 & 3);
        const u32 column = (lane >> 1 & 4) | (lane << 1 & 2);
        // The ABI expects a return address on the stack at entry.
        char* top = launch.stacks + (count + 1) * launch.stack_size - sizeof(void*);
        fibres[count] = {
            (void*)thread_main, top, nullptr, nullptr, lane, row * 8 + column, count, {x, y, z}};
      }
  return count;
}

bool run_threadgroup(const Launch& launch) {
  // All ones is a NaN in every float type.
  for (u64 i = launch.first_threadgroup; i < launch.count; ++i)
    __builtin_memset(launch.regions[i].data, 0xff, launch.regions[i].size);

  if (accesses.clock >> 31) return fail(kTooLong, 0, 0);
  accesses.start_threadgroup();
  const u32 threads = start_threads(launch);
  const u32 simdgroups = (threads + kLanes - 1) / kLanes;
  for (;;) {
    u32 order[kMaxThreads / kLanes] = {};
    for (u32 i = 0; i < simdgroups; ++i) {
      const u32 j = random_below(i + 1);
      order[i] = order[j];
      order[j] = i * kLanes;
    }
    u64 common = 0;
    for (u32 i = 0; i < simdgroups; ++i) {
      u64 site;
      if (!run_simdgroup(order[i], smaller(kLanes, threads - order[i]), site)) return false;
      if (i && site != common) return fail(kGroupsDiverge, common, order[0], site, order[i]);
      common = site;
    }
    if (op_of(common) == kReturn) return true;
    accesses.threadgroup_barrier(detail_of(common));
  }
}

void run_grid(const Launch& launch) {
  u64 total = 1;
  for (u32 axis = 0; axis < 3; ++axis) {
    const u32 grid = state.grid[axis] = launch.grid[axis];
    const u32 size = state.nominal_size[axis] = smaller(launch.threadgroup[axis], grid);
    total *= state.groups[axis] = (grid + size - 1) / size;
  }
  const bool backwards = random_below(2);
  for (u64 i = 0; i < total; ++i) {
    u64 rest = backwards ? total - 1 - i : i;
    for (u32 axis = 0; axis < 3; ++axis) {
      const u32 size = state.nominal_size[axis];
      state.group[axis] = rest % state.groups[axis];
      state.size[axis] = smaller(size, state.grid[axis] - state.group[axis] * size);
      rest /= state.groups[axis];
    }
    if (!run_threadgroup(launch)) {
      for (u32 axis = 0; axis < 3; ++axis) report->group[axis] = state.group[axis];
      return;
    }
  }
}

void check_written(const Region& region) {
  for (u64 i = 0; i < region.size; ++i) {
    if (region.stamps[i]) continue;
    report->kind = kUnwritten;
    report->address = region.start + i;
    return;
  }
}

[[noreturn]] void stop_thread() {
  Fibre* self = state.current;
  self->next = &scheduler;
  pass_on(self);
  __builtin_unreachable();
}

template <u32 N>
__attribute__((always_inline)) inline void stamp(u64 kind, u64 site, u64 address) {
  const u64 number = (address >> kRegionShift) % kRegions;
  const Region& region = emu_regions[number];
  u32* writes = region.stamps + (address - region.start);
  u32* reads = writes + region.size;
  const u32 thread = state.current->index;
  const u32 clash = kind == kWrite
      ? accesses.write<N>(writes, reads, thread)
      : accesses.read<N>(writes, reads, number >= first_threadgroup_region, thread);
  if (!clash) return;
  const Kind race =
      kind == kWrite ? kEarlyWrite : clash < accesses.started ? kForeignRead : kUnfencedRead;
  *report = {race, site, address, N, 0, 0, thread, clash % kTick, {}};
  stop_thread();
}

}  // namespace

extern "C" void emu_fault(u64 kind, u64 site, u64 address, u64 size, u64 alignment) {
  *report = {kind, site, address, size, alignment, 0, state.current->index, 0, {}};
  stop_thread();
}

extern "C" void emu_stamp(u64 kind, u64 site, u64 address, u64 size) {
  if (size == 4) return stamp<4>(kind, site, address);
  if (size == 16) return stamp<16>(kind, site, address);
  if (size == 8) return stamp<8>(kind, site, address);
  if (size == 2) return stamp<2>(kind, site, address);
  for (u64 i = 0; i < size; ++i) stamp<1>(kind, site, address + i);
}

// `stamps` has two zeros for each byte of the outputs and threadgroup arrays.
extern "C" __attribute__((visibility("default"))) u64 emu_launch(
    const Launch* launch, u32* stamps, bool initialised, Report* result) {
  report = result;
  *report = {};
  random_state = launch->seed;
  accesses = {};
  first_threadgroup_region = launch->first_threadgroup + 1;
  emu_regions[0] = {0, 1ul << kRegionShift, nullptr, nullptr};
  for (u64 i = 0; i < launch->count; ++i) {
    const auto& given = launch->regions[i];
    emu_regions[i + 1] = {given.start, given.size, given.data, nullptr};
    if (i < launch->first_output) continue;
    emu_regions[i + 1].stamps = stamps;
    stamps += 2 * given.size;
    if (!initialised) __builtin_memset(given.data, 0xff, given.size);
  }
  run_grid(*launch);
  if (initialised) return report->kind;
  for (u64 i = launch->first_output; i < launch->first_threadgroup && !report->kind; ++i)
    check_written(emu_regions[i + 1]);
  return report->kind;
}
