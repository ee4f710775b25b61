// V4.1's pooling; see ops/pool.py. A threadgroup is a single SIMD group. It pools one group of
// tokens, or fills one slot of the next ring.

#include "include/open_groups.h"

// ---- kernel body ----
const int lane = thread_index_in_simdgroup;
const int item = threadgroup_position_in_grid.x;
const size_t b = threadgroup_position_in_grid.y;
const int tokens = values_shape[1], offset = cursor[2 * b];
const int groups = int(threadgroups_per_grid.x) - SLOTS, slot = item - groups;
if (slot >= 0) {
  dsv4::fill_slot<WIDTH, SLOTS>(values, gates, tokens, ring, next_ring, cursor, b, slot, lane);
  return;
}

const int first = (offset / RATIO + item) * RATIO;
for (int chunk = lane; chunk < WIDTH / 8; chunk += 32) {
  float x[RATIO][8], z[RATIO][8], v[8];
  UNROLL for (int i = 0; i < RATIO; ++i) {
    const int token = metal::min(first + i - offset, tokens - 1);
    const size_t at = (b * tokens + metal::max(token, 0)) * WIDTH;
    const device float* old = ring + (b * SLOTS + (first + i) % SLOTS) * 2 * WIDTH;
    dsv4::load_chunk<float>(dsv4::words_of(token < 0 ? old : values + at), chunk, x[i]);
    dsv4::load_chunk<float>(dsv4::words_of(token < 0 ? old + WIDTH : gates + at), chunk, z[i]);
  }
  UNROLL for (int c = 0; c < 8; ++c) {
    float peak = z[0][c], sum = 0.0f, total = 0.0f;
    UNROLL for (int i = 1; i < RATIO; ++i) peak = metal::max(peak, z[i][c]);
    UNROLL for (int i = 0; i < RATIO; ++i) {
      const float weight = metal::precise::exp(z[i][c] - peak);
      sum += weight * x[i][c];
      total += weight;
    }
    v[c] = sum / total;
  }
  dsv4::store_chunk<T>((device uint4*)pooled, (b * groups + item) * (WIDTH / 8) + chunk, v);
}
