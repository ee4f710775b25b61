// w2 and the sum over the experts of a few tokens; see ops/few_experts.py.
//
// A threadgroup takes 16 rows, for all the tokens. A token's routed experts count as one long row,
// of which a SIMD group takes BAND rows and every PARTSth run of 32 spans.

#include "include/experts.h"

// ---- kernel body ----
constexpr int SPANS = INNER / 32, BAND = 4, BANDS = 16 / BAND, PARTS = SIMDS / BANDS;
threadgroup uint4 tables[2][TABLE / 4];
threadgroup float shares[SIMDS * TOKENS * 16];
threadgroup float parts[PARTS * TOKENS * 16];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int first = 16 * threadgroup_position_in_grid.x;
const int band = simd % BANDS * BAND, part = simd / BANDS;
dsv4::stage_codebook<ROUTED, 32 * SIMDS>(ROUTED_CODEBOOK, &tables[0][0], tid);
dsv4::stage_codebook<SHARED, 32 * SIMDS>(SHARED_CODEBOOK, &tables[1][0], tid);

ROLLED for (int token = 0; token < TOKENS; ++token) {
  dsv4::Tile sums[BAND / 2] = {};
  UNROLL_TWICE for (int done = 0; done < USED * SPANS; done += 32 * PARTS) {
    const uint next = done + 32 * part + lane;
    const bool live = USED * SPANS % (32 * PARTS) == 0 || next < USED * SPANS;
    const uint at = live ? next : 0;
    const size_t expert = chosen[token * USED + at / SPANS];
    const dsv4::Planes rows =
        dsv4::row_in<ROUTED, INNER>(ROUTED_PLANES_0, expert * WIDTH + first + band);
    const device uint4* words = dsv4::words_of(x + token * (USED + 1) * INNER + 32 * at);
    dsv4::Eight<T> input[4] = {};
    UNROLL for (int j = 0; j < 4 && live; ++j) input[j] = dsv4::Eight<T>::load(words, j);
    dsv4::add_spans<ROUTED, T, INNER, BAND>(rows, at % SPANS, input, &tables[0][0], sums);
  }
  const float total = dsv4::row_totals<ROUTED, T, BAND>(sums, lane);
  if (lane < BAND) parts[(part * TOKENS + token) * 16 + band + lane] = total;
}

const dsv4::Planes common = SHARED_PLANES_0;
const dsv4::Inputs inputs = {
    dsv4::words_of(x + USED * INNER), TOKENS, (USED + 1) * INNER / 8, dsv4::words_of(x)};
dsv4::shared_dots<SHARED, T, INNER, SIMDS, 1, TOKENS, TILED>(
    &common, first, inputs, &tables[1][0], simd, lane, &shares[0]);

for (int i = tid; i < 16 * TOKENS; i += 32 * SIMDS) {
  const float total = dsv4::shared_total<PARTS, 16 * TOKENS>(&parts[0], i) +
      dsv4::shared_total<SIMDS, 16 * TOKENS>(&shares[0], i);
  dsv4::put(out, i / 16 * WIDTH + first + i % 16, total);
}
