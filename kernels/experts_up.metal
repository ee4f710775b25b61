// w1, w3 and the SwiGLU of a few tokens; see ops/few_experts.py.
//
// A threadgroup takes 16 rows of the shared expert for all the tokens, or of one token's routed
// expert, of which each SIMD group then takes BAND. A token's last slot is for the shared one.

#include "include/experts.h"

namespace dsv4 {

METAL_FUNC float swiglu(float gate, float up, float limit) {
  gate = metal::min(gate, limit);
  return gate * logistic(gate) * metal::min(metal::max(up, -limit), limit);
}

}  // namespace dsv4

// ---- kernel body ----
constexpr int SPANS = WIDTH / 32;
threadgroup uint4 table[TABLE / 4];
threadgroup float shares[SIMDS * TOKENS * 32];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int first = 16 * threadgroup_position_in_grid.x;
// The shared expert has the most bytes to read, so it starts first.
const int pair = int(threadgroup_position_in_grid.y) - 1;

if (pair < 0) {
  const dsv4::Planes both[2] = {SHARED_PLANES_0, SHARED_PLANES_1};
  const dsv4::Inputs inputs = {dsv4::words_of(x), TOKENS, WIDTH / 8, dsv4::words_of(x)};
  dsv4::stage_codebook<SHARED, 32 * SIMDS>(SHARED_CODEBOOK, &table[0], tid);
  dsv4::shared_dots<SHARED, T, WIDTH, SIMDS, 2, TOKENS, TILED>(
      both, first, inputs, &table[0], simd, lane, &shares[0]);
  for (int i = tid; i < 16 * TOKENS; i += 32 * SIMDS) {
    const int token = i / 16, row = i % 16;
    const float gate = dsv4::shared_total<SIMDS, TOKENS * 32>(&shares[0], 32 * token + row);
    const float up = dsv4::shared_total<SIMDS, TOKENS * 32>(&shares[0], 32 * token + 16 + row);
    const int at = (token * (USED + 1) + USED) * INNER + first + row;
    dsv4::put(hidden, at, dsv4::swiglu(gate, up, LIMIT));
  }
  return;
}

const int token = pair / USED, row = first + BAND * simd;
const size_t at = size_t(chosen[pair]) * INNER + row;
const dsv4::Planes both[2] = {dsv4::row_in<ROUTED, WIDTH>(ROUTED_PLANES_0, at),
                              dsv4::row_in<ROUTED, WIDTH>(ROUTED_PLANES_1, at)};
dsv4::stage_codebook<ROUTED, 32 * SIMDS>(ROUTED_CODEBOOK, &table[0], tid);
dsv4::Tile sums[2][BAND / 2] = {};
ROLLED for (int done = 0; done < SPANS; done += 32) {
  const bool live = SPANS % 32 == 0 || done + int(lane) < SPANS;
  const int span = live ? done + int(lane) : 0;
  const device uint4* input = dsv4::words_of(x + token * WIDTH + 32 * span);
  UNROLL for (int m = 0; m < 2; ++m) {
    dsv4::add_spans<ROUTED, T, WIDTH, BAND>(both[m], span, input, live, &table[0], sums[m]);
  }
}
const float gate = dsv4::row_totals<ROUTED, T, BAND>(sums[0], lane);
const float up = dsv4::row_totals<ROUTED, T, BAND>(sums[1], lane);
if (lane < BAND) {
  const float value = weights[pair] * dsv4::swiglu(gate, up, LIMIT);
  dsv4::put(hidden, (pair + token) * INNER + row + lane, value);
}
