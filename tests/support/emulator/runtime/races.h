// Notices two threads that share memory without a barrier that orders them.
//
// Every byte of the outputs and threadgroup arrays keeps the stamp of its last write, and of its
// first read since a threadgroup barrier. A stamp is the clock, which ticks at each barrier and
// threadgroup, and then the thread's index. Zero means never.
#pragma once

#include "abi.h"

namespace emu {

constexpr u32 kTick = kMaxThreads;
constexpr u32 kSimdgroups = kMaxThreads / kLanes;

struct Order {
  u32 clock;
  u32 started;  // when this threadgroup did
  u32 met;      // its last barrier, whatever the flags
  // By memory, device then threadgroup: the last barrier whose flags cover it.
  u32 fenced[2];
  u32 simd_fenced[2][kSimdgroups];

  void start_threadgroup() { started = met = fenced[0] = fenced[1] = clock += kTick; }

  void threadgroup_barrier(u32 flags) {
    met = clock += kTick;
    for (u32 memory = 0; memory < 2; ++memory)
      if (flags >> memory & 1) fenced[memory] = clock;
  }

  void simdgroup_barrier(u32 flags, u32 simdgroup) {
    clock += kTick;
    for (u32 memory = 0; memory < 2; ++memory)
      if (flags >> memory & 1) simd_fenced[memory][simdgroup] = clock;
  }

  // Both return the stamp of an access that nothing orders before this one, or zero.
  template <u32 N>
  u32 read(const u32* __restrict writes, u32* __restrict reads, u32 memory, u32 thread) const {
    const u32 first = started, fence = fenced[memory], since = met, now = clock | thread;
    const u32 simd_fence = simd_fenced[memory][thread / kLanes];
    // Threadgroup memory holds nothing of an earlier group's; the scheduler has overwritten it.
    const u32 foreign_below = memory ? 0 : first;
    u32 clash = 0;
    for (u32 i = 0; i < N; ++i) {
      const u32 stamp = writes[i], apart = (stamp ^ thread) % kTick;
      const bool ordered = (stamp < fence) | !apart | ((apart < kLanes) & (stamp < simd_fence));
      const u32 found = !ordered | (stamp < foreign_below) ? stamp : 0;
      clash = found > clash ? found : clash;
      reads[i] = reads[i] < since ? now : reads[i];
    }
    return clash;
  }

  // A read has its value before its thread goes on, so a barrier needs no flags to protect it.
  // SIMD groups run one after another, so if another has read this byte, the first reader is in one.
  template <u32 N>
  u32 write(u32* __restrict writes, const u32* __restrict reads, u32 thread) const {
    const u32 since = met, now = clock | thread;
    u32 clash = 0;
    for (u32 i = 0; i < N; ++i) {
      const u32 found = (reads[i] >= since) & ((reads[i] ^ thread) % kTick >= kLanes) ? reads[i] : 0;
      clash = found > clash ? found : clash;
      writes[i] = now;
    }
    return clash;
  }
};

}  // namespace emu
