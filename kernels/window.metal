// The sliding window's KV rows; see ops/window.py. A SIMD group makes one row of the chunk, or
// fills one slot of a ring.

#include "include/window.h"

// ---- kernel body ----
using Rows = ROWS;
const int lane = thread_index_in_simdgroup;
const int item = threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup;
const size_t b = threadgroup_position_in_grid.y;
const int tokens = kv_shape[1], slot = item - tokens;

if (slot < 0) {
  const size_t at = b * tokens + item;
  device uchar* row = (device uchar*)new_kv + at * Rows::BYTES;
  dsv4::pack_row<Rows>(kv + at * Rows::WIDTH, norm, cos_sin + 64 * at, KV_EPS, row, lane);
  return;
}
FILL_RINGS(slot)
