// The sliding window's KV rows; see ops/window.py. A SIMD group makes one row, either of the chunk
// or of the updated ring.
//
// The SIMD groups after those fill the compressors' rings, of which WAITING(X) lists
// X(channels, slots, values, gates, ring, next ring).

#include "include/open_groups.h"

// ---- kernel body ----
using Rows = ROWS;
const int lane = thread_index_in_simdgroup;
const int item = threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup;
const size_t b = threadgroup_position_in_grid.y;
const int tokens = kv_shape[1], slot = item - tokens;

int rest = slot - SLOTS;
#define WAIT(channels, slots, values, gates, old, next)                                        \
  if (rest >= 0 && rest < slots) {                                                             \
    dsv4::fill_slot<channels, slots>(values, gates, tokens, old, next, cursor, b, rest, lane); \
  }                                                                                            \
  rest -= slots;
WAITING(WAIT)
if (slot >= SLOTS) return;

const int token =
    slot < 0 ? item : dsv4::token_for_slot(slot, SLOTS, cursor[2 * b], cursor[2 * b + 1]);
device uchar* row = slot < 0 ? (device uchar*)new_kv + (b * tokens + item) * Rows::BYTES
                             : (device uchar*)next_ring + (b * SLOTS + slot) * Rows::BYTES;
if (token < 0) {
  const device uint2* kept = (const device uint2*)ring + (b * SLOTS + slot) * (Rows::BYTES / 8);
  for (int i = lane; i < Rows::BYTES / 8; i += 32) ((device uint2*)row)[i] = kept[i];
  return;
}

const size_t at = b * tokens + token;
dsv4::pack_row<Rows>(kv + at * Rows::WIDTH, norm, cos_sin + 64 * at, NORM_EPS, row, lane);
