// w1, w3 and the SwiGLU of a few tokens; see ops/few_experts.py.
// A threadgroup takes 16 rows of one expert of one token. The last slot is the shared expert.

#include "include/dots.h"

// ---- kernel body ----
threadgroup uint4 table[TABLE / 4];
threadgroup float shares[32 * SIMDS];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int first = 16 * threadgroup_position_in_grid.x, token = threadgroup_position_in_grid.z;
// The shared expert has the most bytes to read, so it starts first.
const int slot = USED - int(threadgroup_position_in_grid.y);
const device T* input = x + token * WIDTH;

dsv4::Tile sums[2] = {};
if (slot < USED) {
  const size_t expert = chosen[token * USED + slot];
  const dsv4::Planes both[2] = {ROUTED_PLANES_0, ROUTED_PLANES_1};
  dsv4::stage_codebook<ROUTED, 32 * SIMDS>(ROUTED_CODEBOOK, &table[0], tid);
  dsv4::add_token_dots<ROUTED, T, WIDTH, SIMDS, 2, TILED>(
      both, expert * INNER + first, input, &table[0], simd, lane, sums);
} else {
  const dsv4::Planes both[2] = {SHARED_PLANES_0, SHARED_PLANES_1};
  dsv4::stage_codebook<SHARED, 32 * SIMDS>(SHARED_CODEBOOK, &table[0], tid);
  dsv4::add_token_dots<SHARED, T, WIDTH, SIMDS, 2, TILED>(
      both, first, input, &table[0], simd, lane, sums);
}
dsv4::share_sums<2, 1, TILED>(sums, &shares[0], simd, lane);

if (tid < 16) {
  const float limit = LIMIT;
  const float gate = metal::min(dsv4::shared_total<SIMDS, 32>(&shares[0], tid), limit);
  const float up = dsv4::shared_total<SIMDS, 32>(&shares[0], 16 + tid);
  const float value = gate * dsv4::logistic(gate) * metal::min(metal::max(up, -limit), limit);
  dsv4::put(hidden, (token * (USED + 1) + slot) * INNER + first + tid, value);
}
