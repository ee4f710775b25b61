// The values of a kernel's arguments. Thread attributes are functions of the same name.
#pragma once

#include <metal_vector>

namespace emu {

EMU_INLINE u64 buffer(u64 index) { return emu_regions[index + 1].start; }

namespace attribute {

EMU_INLINE uint3 triple(const u32* values) { return uint3(values[0], values[1], values[2]); }
EMU_INLINE uint simdgroups(uint3 size) { return (size.x * size.y * size.z + kLanes - 1) / kLanes; }

EMU_INLINE uint3 threads_per_grid() { return triple(emu_state.grid); }
EMU_INLINE uint3 threadgroups_per_grid() { return triple(emu_state.groups); }
EMU_INLINE uint3 threadgroup_position_in_grid() { return triple(emu_state.group); }
EMU_INLINE uint3 threads_per_threadgroup() { return triple(emu_state.size); }
EMU_INLINE uint3 dispatch_threads_per_threadgroup() { return triple(emu_state.nominal_size); }
EMU_INLINE uint3 thread_position_in_threadgroup() { return triple(emu_state.current->position); }
EMU_INLINE uint3 thread_position_in_grid() {
  return threadgroup_position_in_grid() * dispatch_threads_per_threadgroup() +
      thread_position_in_threadgroup();
}

EMU_INLINE uint threads_per_simdgroup() { return kLanes; }
EMU_INLINE uint thread_execution_width() { return kLanes; }
EMU_INLINE uint thread_index_in_threadgroup() { return emu_state.current->index; }
EMU_INLINE uint thread_index_in_simdgroup() { return emu_state.current->lane; }
EMU_INLINE uint simdgroup_index_in_threadgroup() { return emu_state.current->index / kLanes; }
EMU_INLINE uint simdgroups_per_threadgroup() { return simdgroups(threads_per_threadgroup()); }
EMU_INLINE uint dispatch_simdgroups_per_threadgroup() {
  return simdgroups(dispatch_threads_per_threadgroup());
}

}  // namespace attribute
}  // namespace emu
