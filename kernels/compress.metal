// The compressor; see ops/compress.py. A SIMD group pools one row, or fills one slot of the next
// ring.

#include "include/rows.h"

// ---- kernel body ----
using Rows = ROWS;
constexpr int CHUNKS = Rows::WIDTH / 8, HELD = (CHUNKS + 31) / 32;
constexpr int CHANNELS = Rows::WIDTH * (SPAN / RATIO);
const int lane = thread_index_in_simdgroup;
const int item = threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup;
const size_t b = threadgroup_position_in_grid.y;
const int tokens = values_shape[1], groups = GROUPS, offset = cursor[2 * b];
const device float* old = ring + b * SLOTS * 2 * CHANNELS;

if (item >= groups) {
  const int slot = item - groups;
  if (slot >= SLOTS) return;
  const int token = dsv4::token_for_slot(slot, SLOTS, offset, cursor[2 * b + 1]);
  const size_t at = (b * tokens + metal::max(token, 0)) * CHANNELS;
  const device uint4* value = dsv4::words_of(token < 0 ? old + 2 * slot * CHANNELS : values + at);
  const device uint4* gate = token < 0 ? value + CHANNELS / 4 : dsv4::words_of(gates + at);
  device uint4* out = (device uint4*)(next_ring + (b * SLOTS + slot) * 2 * CHANNELS);
  // All loads come before the first store, or each would wait for the one before.
  constexpr int WORDS = (CHANNELS / 4 + 31) / 32;
  uint4 held[2 * WORDS];
  UNROLL for (int n = 0; n < WORDS; ++n) {
    const int i = metal::min(lane + 32 * n, CHANNELS / 4 - 1);
    held[2 * n] = value[i];
    held[2 * n + 1] = gate[i];
  }
  UNROLL for (int n = 0; n < WORDS; ++n) {
    const int i = lane + 32 * n;
    if (i >= CHANNELS / 4) continue;
    out[i] = held[2 * n];
    out[CHANNELS / 4 + i] = held[2 * n + 1];
  }
  return;
}

// An online softmax for each channel, over the tokens of the span.
const int first = (offset / RATIO + item + 1) * RATIO - SPAN;
float v[8 * HELD] = {};
UNROLL for (int n = 0; n < HELD; ++n) {
  const int chunk = lane + 32 * n;
  if (chunk >= CHUNKS) continue;
  float peak[8], total[8] = {};
  UNROLL for (int c = 0; c < 8; ++c) peak[c] = -INFINITY;
  UNROLL_TWICE for (int i = metal::max(-first, 0); i < SPAN; ++i) {
    const int position = first + i, token = metal::min(position - offset, tokens - 1);
    const size_t at = (b * tokens + metal::max(token, 0)) * CHANNELS;
    const device float* value = token < 0 ? old + 2 * (position % SLOTS) * CHANNELS : values + at;
    const device float* gate = token < 0 ? value + CHANNELS : gates + at;
    // With overlap, the earlier group speaks through the first half of its channels.
    const int channel = (i / RATIO) * CHUNKS + chunk;
    float x[8], z[8], bias[8];
    dsv4::load_chunk<float>(dsv4::words_of(value), channel, x);
    dsv4::load_chunk<float>(dsv4::words_of(gate), channel, z);
    dsv4::load_chunk<float>(dsv4::words_of(ape + (i % RATIO) * CHANNELS), channel, bias);
    UNROLL for (int c = 0; c < 8; ++c) {
      const float score = z[c] + bias[c];
      const float ratio = metal::precise::exp(-metal::abs(score - peak[c]));
      const float before = score > peak[c] ? ratio : 1.0f, weight = score > peak[c] ? 1.0f : ratio;
      v[8 * n + c] = v[8 * n + c] * before + weight * x[c];
      total[c] = total[c] * before + weight;
      peak[c] = metal::max(peak[c], score);
    }
  }
  UNROLL for (int c = 0; c < 8; ++c) v[8 * n + c] /= total[c];
}
const size_t row = b * groups + item;
dsv4::finish_row<Rows>(v, norm, turns + 64 * row, NORM_EPS, OUT + row * Rows::BYTES, lane);
