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

  // Both return the stamp of an access that nothing orders before this one, or zero. Nearly all
  // accesses are settled by one comparison of all their bytes.
  template <u32 N>
  __attribute__((always_inline)) u32 read(u32* writes, u32* reads, u32 memory, u32 thread) const {
    typedef u32 Stamps __attribute__((ext_vector_type(N), aligned(4)));
    Stamps& first_reads = *(Stamps*)reads;
    first_reads = first_reads < met ? Stamps(clock | thread) : first_reads;
    if (memory && __builtin_reduce_max(*(Stamps*)writes) < fenced[memory]) return 0;
    return unordered_write(writes, N, memory, thread);
  }

  // A read has its value before its thread goes on, so a barrier needs no flags to protect it.
  // SIMD groups run one after another, so if another has read a byte, the first reader is in one.
  template <u32 N>
  __attribute__((always_inline)) u32 write(u32* writes, u32* reads, u32 thread) const {
    typedef u32 Stamps __attribute__((ext_vector_type(N), aligned(4)));
    *(Stamps*)writes = clock | thread;
    if (__builtin_reduce_max(*(Stamps*)reads) < met) return 0;
    return unordered_read(reads, N, thread);
  }

 private:
  __attribute__((noinline))
  u32 unordered_write(const u32* writes, u32 size, u32 memory, u32 thread) const {
    for (u32 i = 0; i < size; ++i) {
      const u32 stamp = writes[i], apart = (stamp ^ thread) % kTick;
      // Threadgroup memory holds nothing of an earlier group's; the scheduler has overwritten it.
      if (stamp && stamp < started && !memory) return stamp;
      if (stamp < fenced[memory] || !apart) continue;
      if (apart >= kLanes || stamp >= simd_fenced[memory][thread / kLanes]) return stamp;
    }
    return 0;
  }

  __attribute__((noinline)) u32 unordered_read(const u32* reads, u32 size, u32 thread) const {
    for (u32 i = 0; i < size; ++i)
      if (reads[i] >= met && (reads[i] ^ thread) % kTick >= kLanes) return reads[i];
    return 0;
  }
};

}  // namespace emu
