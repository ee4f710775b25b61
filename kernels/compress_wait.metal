// The compressor in a step that completes no group: it only saves its inputs in the ring. See
// ops/compress.py. V4 leaves this to window.metal, unless its activations are being recorded.

#include "include/open_groups.h"

// ---- kernel body ----
const int slot = threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup;
if (slot >= SLOTS) return;
dsv4::fill_slot<CHANNELS, SLOTS>(values, gates, values_shape[1], ring, next_ring, cursor,
                                 threadgroup_position_in_grid.y, slot, thread_index_in_simdgroup);
