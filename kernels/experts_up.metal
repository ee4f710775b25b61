// w1, w3 and the SwiGLU of a few tokens; see ops/few_experts.py.
//
// A threadgroup takes 16 rows of the shared expert for all the tokens, or of one token's routed
// expert. `hidden` has USED + 1 rows for each token, of which the last is the shared expert's.
// Matrix 0 is w1 and matrix 1 is w3. With two TABLES, each has a codebook of its own.
// A streamed model launches it twice, for different experts: where SKIPPED holds, a row is filled
// with INSTEAD and no weight is read. See ops/split_experts.py.

#include "include/experts.h"

namespace dsv4 {

METAL_FUNC float swiglu(float gate, float up, float limit) {
  gate = metal::min(gate, limit);
  return gate * logistic(gate) * metal::min(metal::max(up, -limit), limit);
}

// Stage the codebooks of w1 and w3. Every thread of the group must call this.
template <typename Gate, typename Up, int THREADS, int SECOND>
METAL_FUNC void stage_both(
    const device uint* gate, const device uint* up, threadgroup uint4* table, int tid) {
  stage_codebook<Gate, THREADS>(gate, table, tid);
  if (SECOND != 0) stage_codebook<Up, THREADS>(up, table + SECOND, tid);
}

}  // namespace dsv4

// ---- kernel body ----
constexpr int SPANS = WIDTH / 32, BAND = 16 / SIMDS, WORDS = sizeof(T) / 2;
constexpr int INPUT = 4 * SPANS * WORDS, SHARES = SIMDS * TOKENS * 16;
constexpr int SECOND = (TABLES - 1) * TABLE / 4;
threadgroup uint4 table[TABLES * TABLE / 4];
// It holds either the token or the partial sums of both matrices.
threadgroup uint4 staged[TILED_EXPERTS && INPUT > SHARES / 2 ? INPUT : SHARES / 2];
threadgroup float* shares = (threadgroup float*)&staged[0];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int first = 16 * threadgroup_position_in_grid.x;
// The shared expert has the most bytes to read, so it starts first.
const int pair = int(threadgroup_position_in_grid.y) - 1;

if (SKIPPED) {
  const int rows = pair < 0 ? COUNT : 1;
  for (int i = tid; i < 16 * rows; i += 32 * SIMDS) {
    const int row = pair < 0 ? i / 16 * (USED + 1) + USED : pair + pair / USED;
    const int at = row * INNER + first + i % 16;
    dsv4::put(hidden, at, INSTEAD);
  }
  return;
}

if (pair < 0) {
  using Dots = DOTS<T, WIDTH, SIMDS, 16, TOKENS>;
  const int tokens = COUNT;
  const dsv4::Inputs inputs = {dsv4::words_of(x), tokens, WIDTH / 8, dsv4::words_of(x)};
  dsv4::stage_both<SHARED_0, SHARED_1, 32 * SIMDS, SECOND>(
      SHARED_CODEBOOK_0, SHARED_CODEBOOK_1, &table[0], tid);
  Dots::template run<SHARED_0, false>(
      SHARED_PLANES_0, first, 16, inputs, &table[0], simd, lane, shares);
  Dots::template run<SHARED_1, false>(
      SHARED_PLANES_1, first, 16, inputs, &table[SECOND], simd, lane, shares + SHARES);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  for (int i = tid; i < 16 * tokens; i += 32 * SIMDS) {
    const float gate = dsv4::shared_total<Dots::PARTS, 16 * TOKENS>(shares, i);
    const float up = dsv4::shared_total<Dots::PARTS, 16 * TOKENS>(shares + SHARES, i);
    const int at = (i / 16 * (USED + 1) + USED) * INNER + first + i % 16;
    dsv4::put(hidden, at, dsv4::swiglu(gate, up, LIMIT));
  }
  return;
}

const int token = pair / USED;
const size_t start = size_t(chosen[pair]) * INNER + first;
const device uint4* words = dsv4::words_of(x + token * WIDTH);
// Each lane will read a span of x. Swizzling its four chunks keeps lanes in different banks.
UNROLL for (int done = 0; TILED_EXPERTS && done < INPUT; done += 32 * SIMDS) {
  const int word = done + tid, turn = (word / WORDS >> 3) & 3;
  if (word < INPUT) staged[word ^ (turn * WORDS)] = words[word];
}
dsv4::stage_both<ROUTED_0, ROUTED_1, 32 * SIMDS, SECOND>(
    ROUTED_CODEBOOK_0, ROUTED_CODEBOOK_1, &table[0], tid);

if (!TILED_EXPERTS) {
  using Dots = dsv4::RowDots<T, WIDTH, SIMDS, 16, 1>;
  const dsv4::Inputs inputs = {words, 1, 0, words};
  Dots::template run<ROUTED_0, false>(
      ROUTED_PLANES_0, start, 16, inputs, &table[0], simd, lane, shares);
  Dots::template run<ROUTED_1, false>(
      ROUTED_PLANES_1, start, 16, inputs, &table[SECOND], simd, lane, shares + SHARES);
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (tid < 16) {
    const float gate = dsv4::shared_total<Dots::PARTS, 16>(shares, tid);
    const float up = dsv4::shared_total<Dots::PARTS, 16>(shares + SHARES, tid);
    const float value = weights[pair] * dsv4::swiglu(gate, up, LIMIT);
    dsv4::put(hidden, (pair + token) * INNER + first + tid, value);
  }
  return;
}

// Staging a codebook ends in a barrier, which also covers x.
if (ROUTED_0::CODEBOOK_WORDS == 0) threadgroup_barrier(mem_flags::mem_threadgroup);
const dsv4::Planes gates = dsv4::row_in<ROUTED_0, WIDTH>(ROUTED_PLANES_0, start + BAND * simd);
const dsv4::Planes ups = dsv4::row_in<ROUTED_1, WIDTH>(ROUTED_PLANES_1, start + BAND * simd);
dsv4::Tile sums[2][BAND / 2] = {};
UNROLL_TWICE for (int done = 0; done < SPANS; done += 32) {
  const bool live = SPANS % 32 == 0 || done + int(lane) < SPANS;
  const int span = live ? done + int(lane) : 0;
  dsv4::Eight<T> input[4] = {};
  UNROLL for (int j = 0; j < 4 && live; ++j) {
    input[j] = dsv4::Eight<T>::load(&staged[0], 4 * (done + lane) + (j ^ ((lane >> 1) & 3)));
  }
  dsv4::add_spans<ROUTED_0, T, WIDTH, BAND>(gates, span, input, &table[0], sums[0]);
  dsv4::add_spans<ROUTED_1, T, WIDTH, BAND>(ups, span, input, &table[SECOND], sums[1]);
}
const float gate = dsv4::row_totals<ROUTED_0, T, BAND>(sums[0], lane);
const float up = dsv4::row_totals<ROUTED_1, T, BAND>(sums[1], lane);
if (lane < BAND) {
  const float value = weights[pair] * dsv4::swiglu(gate, up, LIMIT);
  dsv4::put(hidden, (pair + token) * INNER + first + BAND * simd + lane, value);
}
