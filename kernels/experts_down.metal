// w2 and the weighted sum over the experts of a few tokens; see ops/few_experts.py.
// A threadgroup takes 16 rows of all the experts of one token.

#include "include/dots.h"

// ---- kernel body ----
threadgroup uint4 tables[2][TABLE / 4];
threadgroup float shares[16 * SIMDS];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int first = 16 * threadgroup_position_in_grid.x, token = threadgroup_position_in_grid.y;
const device T* hidden = x + token * (USED + 1) * INNER;
const dsv4::Planes routed = ROUTED_PLANES_0, common = SHARED_PLANES_0;
dsv4::stage_codebook<ROUTED, 32 * SIMDS>(ROUTED_CODEBOOK, &tables[0][0], tid);
dsv4::stage_codebook<SHARED, 32 * SIMDS>(SHARED_CODEBOOK, &tables[1][0], tid);

dsv4::Tile sums = {};
dsv4::add_token_dots<SHARED, T, INNER, SIMDS, 1, TILED>(
    &common, first, hidden + USED * INNER, &tables[1][0], simd, lane, &sums);
UNROLL_TWICE for (int slot = 0; slot < USED; ++slot) {
  const size_t expert = chosen[token * USED + slot];
  dsv4::Tile its = {};
  dsv4::add_token_dots<ROUTED, T, INNER, SIMDS, 1, TILED>(
      &routed, expert * WIDTH + first, hidden + slot * INNER, &tables[0][0], simd, lane, &its);
  sums.upper[0] = metal::fma(weights[token * USED + slot], its.upper[0], sums.upper[0]);
  sums.lower[0] = metal::fma(weights[token * USED + slot], its.lower[0], sums.lower[0]);
}
dsv4::share_sums<1, 1, TILED>(&sums, &shares[0], simd, lane);
if (tid < 16) {
  dsv4::put(out, token * WIDTH + first + tid, dsv4::shared_total<SIMDS, 16>(&shares[0], tid));
}
