// Merges the partial softmaxes of split attention, adds the sink, and applies the inverse RoPE to
// the result; see ops/attend.py.
//
// A threadgroup takes one head of one token. Lane p weighs part p; then each chunk is summed by
// four lanes, so that a long list of parts costs few round trips to memory.

#include "include/rows.h"

// ---- kernel body ----
constexpr int CHUNKS = WIDTH / 8;
const size_t head = threadgroup_position_in_grid.x;
const int lane = thread_index_in_simdgroup, count = parts_shape[3];
const int chunk = 8 * simdgroup_index_in_threadgroup + dsv4::tile_row(lane);
const device float* mine = parts + head * count * (WIDTH + 8);

const float sink = sinks[head % HEADS];
const float peak = lane < count ? mine[lane * (WIDTH + 8) + WIDTH] : -INFINITY;
const float total = lane < count ? mine[lane * (WIDTH + 8) + WIDTH + 1] : 0.0f;
const float top = metal::max(simd_max(peak), sink);
const float weight = metal::fast::exp(peak - top);
const float share = weight / (simd_sum(weight * total) + metal::fast::exp(sink - top));

float v[8] = {};
UNROLL for (int first = 0; first < 32; first += 4) {
  const int part = first + dsv4::tile_quad(lane);
  const float factor = simd_shuffle(share, ushort(part));
  float sums[8];
  const int at = metal::min(part, count - 1) * (CHUNKS + 1) + chunk;
  dsv4::load_chunk<float>(dsv4::words_of(mine), at, sums);
  UNROLL for (int i = 0; i < 8; ++i) v[i] = metal::fma(factor, sums[i], v[i]);
}
UNROLL for (int i = 0; i < 8; ++i) v[i] = dsv4::quads_total(v[i]);
if (dsv4::tile_quad(lane) != 0) return;
const int tail_chunk = chunk - (CHUNKS - 8);
if (tail_chunk >= 0) dsv4::rotate(v, cos_sin + 64 * (head / HEADS), tail_chunk, -1.0f);
dsv4::store_chunk<T>((device uint4*)out, head * CHUNKS + chunk, v);
