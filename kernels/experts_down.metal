// w2 and the sum over the experts of a few tokens; see ops/few_experts.py.
//
// A threadgroup takes 16 rows, for up to TOKENS tokens. The same row of a token's routed experts
// counts as one long row. A SIMD group takes BAND such rows, and one of PARTS shares of their
// spans. Expert e is at PLACE(e) in its stack.

#include "include/experts.h"

// ---- kernel body ----
using Dots = DOTS<T, INNER, SIMDS, 16, TOKENS>;
constexpr int SPANS = INNER / 32, BAND = 4, BANDS = 16 / BAND, PARTS = SIMDS / BANDS;
threadgroup uint4 tables[2][TABLE / 4];
threadgroup float shares[Dots::PARTS * TOKENS * 16];
threadgroup float parts[PARTS * TOKENS * 16];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const uint bundles = uint(COUNT + TOKENS - 1) / TOKENS;
const int first = 16 * int(threadgroup_position_in_grid.x / bundles);
const int earlier = TOKENS * int(threadgroup_position_in_grid.x % bundles);
const int tokens = metal::min(COUNT - earlier, TOKENS);
const device T* hidden = x + earlier * (USED + 1) * INNER;
const int choices = earlier * USED;
const int band = simd % BANDS * BAND, part = simd / BANDS;
dsv4::stage_codebook<ROUTED_0, 32 * SIMDS>(ROUTED_CODEBOOK_0, &tables[0][0], tid);
dsv4::stage_codebook<SHARED_0, 32 * SIMDS>(SHARED_CODEBOOK_0, &tables[1][0], tid);

// The band of the expert that span `at` of the long row belongs to.
#define BAND_AT(at)                              \
  dsv4::row_in<ROUTED_0, INNER>(ROUTED_PLANES_0, \
      size_t(PLACE(chosen[choices + token * USED + (at) / SPANS])) * WIDTH + first + band)

ROLLED for (int token = 0; token < tokens; ++token) {
  const device uint4* words = dsv4::words_of(hidden + token * (USED + 1) * INNER);
  float total = 0.0f;
  if (TILED_EXPERTS) {
    dsv4::Tile sums[BAND / 2] = {};
    UNROLL_TWICE for (int done = 0; done < USED * SPANS; done += 32 * PARTS) {
      const uint next = done + 32 * part + lane;
      const bool live = USED * SPANS % (32 * PARTS) == 0 || next < USED * SPANS;
      const uint at = live ? next : 0;
      const dsv4::Planes rows = BAND_AT(at);
      dsv4::Eight<T> input[4];
      const device uint4* span = words + at * 2 * sizeof(T);
      UNROLL for (int j = 0; j < 4; ++j) input[j] = dsv4::Eight<T>::load(span, j);
      dsv4::clear_unless<T, 4>(live, input);
      dsv4::add_spans<ROUTED_0, T, INNER, BAND, 1>(rows, at % SPANS, input, &tables[0][0], sums);
    }
    total = dsv4::row_totals<ROUTED_0, T, BAND>(sums, lane);
  } else {
    const dsv4::Inputs input = {words, 1, 0, words};
    float sums[BAND] = {};
    ROLLED for (uint at = 32 * part + lane; at < USED * SPANS; at += 32 * PARTS) {
      dsv4::add_span_dots<ROUTED_0, T, INNER, BAND, 1, false>(
          BAND_AT(at), BAND - 1, at % SPANS, input, 4 * at, &tables[0][0], sums);
    }
    UNROLL for (int r = 0; r < BAND; ++r) {
      const float sum = simd_sum(sums[r]);
      if (int(lane) == r) total = sum;
    }
  }
  if (lane < BAND) parts[(part * TOKENS + token) * 16 + band + lane] = total;
}

const dsv4::Inputs inputs = {
    dsv4::words_of(hidden + USED * INNER), tokens, (USED + 1) * INNER / 8, dsv4::words_of(x)};
Dots::template run<SHARED_0, false>(
    SHARED_PLANES_0, first, 16, inputs, &tables[1][0], simd, lane, &shares[0]);
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int i = tid; i < 16 * tokens; i += 32 * SIMDS) {
  const float total = dsv4::shared_total<PARTS, 16 * TOKENS>(&parts[0], i) +
      dsv4::shared_total<Dots::PARTS, 16 * TOKENS>(&shares[0], i);
  dsv4::put(out, (earlier + i / 16) * WIDTH + first + i % 16, total);
}
