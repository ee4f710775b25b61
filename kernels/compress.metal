// The compressor; see ops/compress.py. A SIMD group pools one row, or fills one slot of the next
// ring.

#include "include/open_groups.h"

// ---- kernel body ----
using Rows = ROWS;
constexpr int CHUNKS = Rows::WIDTH / 8, HELD = (CHUNKS + 31) / 32;
constexpr int CHANNELS = Rows::WIDTH * (SPAN / RATIO);
const int lane = thread_index_in_simdgroup;
const int item = threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup;
const size_t b = threadgroup_position_in_grid.y;
const int tokens = values_shape[1], groups = cos_sin_shape[1], offset = cursor[2 * b];
const device float* old = ring + b * SLOTS * 2 * CHANNELS;

if (item >= groups) {
  const int slot = item - groups;
  if (slot < SLOTS) {
    dsv4::fill_slot<CHANNELS, SLOTS>(values, gates, tokens, ring, next_ring, cursor, b, slot, lane);
  }
  return;
}

// An online softmax for each channel, over the tokens of the span.
static_assert(RATIO % 4 == 0, "tokens are pooled four at a time");
const int first = (offset / RATIO + item + 1) * RATIO - SPAN;
float v[8 * HELD] = {};
UNROLL for (int n = 0; n < HELD; ++n) {
  const int chunk = lane + 32 * n;
  if (chunk >= CHUNKS) continue;
  float peak[8], total[8] = {};
  UNROLL for (int c = 0; c < 8; ++c) peak[c] = -INFINITY;
  // Four tokens at a time, with no branch between them, so that their loads overlap.
  for (int four = metal::max(-first, 0); four < SPAN; four += 4)
  UNROLL for (int next = 0; next < 4; ++next) {
    const int i = four + next, position = first + i;
    const int token = metal::min(position - offset, tokens - 1);
    const size_t at = (b * tokens + metal::max(token, 0)) * CHANNELS;
    const device float* value = token < 0 ? old + 2 * (position % SLOTS) * CHANNELS : values + at;
    const device float* gate = token < 0 ? value + CHANNELS : gates + at;
    // With overlap, the earlier group gives the first half of its channels; this one, the rest.
    const int channel = (i / RATIO) * CHUNKS + chunk;
    float x[8], z[8], bias[8];
    dsv4::load_chunk<float>(dsv4::words_of(value), channel, x);
    dsv4::load_chunk<float>(dsv4::words_of(gate), channel, z);
    dsv4::load_chunk<float>(dsv4::words_of(ape + (i % RATIO) * CHANNELS), channel, bias);
    UNROLL for (int c = 0; c < 8; ++c) {
      const float score = z[c] + bias[c];
      const float ratio = metal::fast::exp(-metal::abs(score - peak[c]));
      const float before = score > peak[c] ? ratio : 1.0f, weight = score > peak[c] ? 1.0f : ratio;
      v[8 * n + c] = v[8 * n + c] * before + weight * x[c];
      total[c] = total[c] * before + weight;
      peak[c] = metal::max(peak[c], score);
    }
  }
  UNROLL for (int c = 0; c < 8; ++c) v[8 * n + c] /= total[c];
}
const size_t row = b * groups + item;
device uchar* out = (device uchar*)rows + row * Rows::BYTES;
dsv4::finish_row<Rows>(v, norm, cos_sin + 64 * row, NORM_EPS, out, lane);
