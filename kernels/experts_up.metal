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
constexpr int SPANS = WIDTH / 32, BAND = 16 / SIMDS, WORDS = sizeof(T) / 2;
constexpr int INPUT = 4 * SPANS * WORDS, SHARES = SIMDS * TOKENS * 8;
threadgroup uint4 table[TABLE / 4];
threadgroup uint4 staged[INPUT > SHARES ? INPUT : SHARES];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int first = 16 * threadgroup_position_in_grid.x;
// The shared expert has the most bytes to read, so it starts first.
const int pair = int(threadgroup_position_in_grid.y) - 1;

if (pair < 0) {
  threadgroup float* shares = (threadgroup float*)&staged[0];
  const dsv4::Planes both[2] = {SHARED_PLANES_0, SHARED_PLANES_1};
  const dsv4::Inputs inputs = {dsv4::words_of(x), TOKENS, WIDTH / 8, dsv4::words_of(x)};
  dsv4::stage_codebook<SHARED, 32 * SIMDS>(SHARED_CODEBOOK, &table[0], tid);
  dsv4::shared_dots<SHARED, T, WIDTH, SIMDS, 2, TOKENS, TILED>(
      both, first, inputs, &table[0], simd, lane, shares);
  for (int i = tid; i < 16 * TOKENS; i += 32 * SIMDS) {
    const int token = i / 16, row = i % 16;
    const float gate = dsv4::shared_total<SIMDS, TOKENS * 32>(shares, 32 * token + row);
    const float up = dsv4::shared_total<SIMDS, TOKENS * 32>(shares, 32 * token + 16 + row);
    const int at = (token * (USED + 1) + USED) * INNER + first + row;
    dsv4::put(hidden, at, dsv4::swiglu(gate, up, LIMIT));
  }
  return;
}

const int token = pair / USED, row = first + BAND * simd;
const size_t at = size_t(chosen[pair]) * INNER + row;
const dsv4::Planes both[2] = {dsv4::row_in<ROUTED, WIDTH>(ROUTED_PLANES_0, at),
                              dsv4::row_in<ROUTED, WIDTH>(ROUTED_PLANES_1, at)};
// Each lane will read a span of x. Shuffling its four chunks keeps lanes in different banks.
UNROLL for (int done = 0; done < INPUT; done += 32 * SIMDS) {
  const int word = done + tid, turn = (word / WORDS >> 3) & 3;
  if (word < INPUT) staged[word ^ (turn * WORDS)] = dsv4::words_of(x + token * WIDTH)[word];
}
dsv4::stage_codebook<ROUTED, 32 * SIMDS>(ROUTED_CODEBOOK, &table[0], tid);
if (ROUTED::CODEBOOK_WORDS == 0) threadgroup_barrier(mem_flags::mem_threadgroup);

dsv4::Tile sums[2][BAND / 2] = {};
UNROLL_TWICE for (int done = 0; done < SPANS; done += 32) {
  const bool live = SPANS % 32 == 0 || done + int(lane) < SPANS;
  const int span = live ? done + int(lane) : 0;
  dsv4::Eight<T> input[4] = {};
  UNROLL for (int j = 0; j < 4 && live; ++j) {
    input[j] = dsv4::Eight<T>::load(&staged[0], 4 * (done + lane) + (j ^ ((lane >> 1) & 3)));
  }
  UNROLL for (int m = 0; m < 2; ++m) {
    dsv4::add_spans<ROUTED, T, WIDTH, BAND>(both[m], span, input, &table[0], sums[m]);
  }
}
const float gate = dsv4::row_totals<ROUTED, T, BAND>(sums[0], lane);
const float up = dsv4::row_totals<ROUTED, T, BAND>(sums[1], lane);
if (lane < BAND) {
  const float value = weights[pair] * dsv4::swiglu(gate, up, LIMIT);
  dsv4::put(hidden, (pair + token) * INNER + row + lane, value);
}
