// The compressor; see ops/compress.py. A threadgroup pools one row, with a thread on each channel.
// In the threadgroups after those, each SIMD group fills one slot of the next ring.

#include "include/open_groups.h"

// ---- kernel body ----
using Rows = ROWS;
constexpr int WIDTH = Rows::WIDTH, CHUNKS = WIDTH / 8, HELD = (CHUNKS + 31) / 32;
constexpr int CHANNELS = WIDTH * (SPAN / RATIO), BATCH = 8;
static_assert(SPAN % BATCH == 0, "tokens are pooled eight at a time");
threadgroup uint4 pooled[WIDTH / 4];
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int group = threadgroup_position_in_grid.x;
const size_t b = threadgroup_position_in_grid.y;
const int tokens = values_shape[1], groups = cos_sin_shape[1], offset = cursor[2 * b];
const device float* old = ring + b * SLOTS * 2 * CHANNELS;

if (group >= groups) {
  const int slot = (group - groups) * SIMDS + simd;
  if (slot < SLOTS) {
    dsv4::fill_slot<CHANNELS, SLOTS>(values, gates, tokens, ring, next_ring, cursor, b, slot, lane);
  }
  return;
}

// An online softmax over the tokens of the span. No branch parts a batch's loads, so they overlap.
const int first = (offset / RATIO + group + 1) * RATIO - SPAN;
for (int own = thread_index_in_threadgroup; own < WIDTH; own += 32 * SIMDS) {
  float peak = -INFINITY, total = 0.0f, sum = 0.0f;
  for (int done = 0; done < SPAN; done += BATCH) {
    float x[BATCH], score[BATCH];
    const float before = peak;
    UNROLL for (int n = 0; n < BATCH; ++n) {
      // The first row's overlap lies before the sequence. It reads token 0, and gives it no weight.
      const int i = done + n, position = metal::max(first + i, 0);
      const int token = metal::min(position - offset, tokens - 1);
      const size_t at = (b * tokens + metal::max(token, 0)) * CHANNELS;
      const device float* value = token < 0 ? old + 2 * (position % SLOTS) * CHANNELS : values + at;
      const device float* gate = token < 0 ? value + CHANNELS : gates + at;
      // With overlap, the earlier group gives the first half of its channels; this one, the rest.
      const int channel = i / RATIO * WIDTH + own;
      const float biased = gate[channel] + ape[i % RATIO * CHANNELS + channel];
      x[n] = value[channel];
      score[n] = first + i < 0 ? -INFINITY : biased;
      peak = metal::max(peak, score[n]);
    }
    const float decay = metal::fast::exp(before - peak);
    total *= decay;
    sum *= decay;
    UNROLL for (int n = 0; n < BATCH; ++n) {
      const float weight = metal::fast::exp(score[n] - peak);
      total += weight;
      sum = metal::fma(weight, x[n], sum);
    }
  }
  ((threadgroup float*)&pooled[0])[own] = sum / total;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
if (simd > 0) return;

float v[8 * HELD] = {};
UNROLL for (int n = 0; n < HELD; ++n) {
  if (lane + 32 * n < CHUNKS) dsv4::load_chunk<float>(&pooled[0], lane + 32 * n, v + 8 * n);
}
const size_t row = b * groups + group;
device uchar* out = (device uchar*)rows + row * Rows::BYTES;
dsv4::finish_row<Rows>(v, norm, cos_sin + 64 * row, NORM_EPS, out, lane);
