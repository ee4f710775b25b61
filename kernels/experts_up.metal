// w1, w3 and the SwiGLU of a few tokens; see ops/few_experts.py.
//
// A threadgroup takes 16 rows of the shared expert for all the tokens, TOKENS at a time, or of one
// token's routed expert. `hidden` has USED + 1 rows for each token, with the shared expert's last.
// Matrix 0 is w1 and matrix 1 is w3. With two TABLES, each has a codebook of its own.
// A streamed model launches it twice, for different experts: where SKIPPED holds, a row is filled
// with INSTEAD and no weight is read. Expert e is at PLACE(e). See ops/split_experts.py.
//
// Of the tokens that chose one expert, every second leaves its work to the one before, which
// decodes the weights once for both. With a GUIDE there is one token, and each threadgroup first
// does route.metal's work.

#include "include/experts.h"
#include "include/routing.h"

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

// One row's products with one token. A thread that holds none has a `token` past the last.
struct GateAndUp {
  float gate;
  float up;
  int token;
  int row;
};

// 16 rows of a routed expert's w1 and w3, from `start` on. A token's sums do not depend on whether
// it shares the decoding with another.
template <typename Gate, typename Up, typename T, int WIDTH, int SIMDS, bool TILED>
struct RoutedUp {
  // If TILED, `staged` holds the first of the N tokens. Otherwise it has room for partial sums.
  template <int N>
  static METAL_FUNC GateAndUp run(
      Planes w1, Planes w3, size_t start, Inputs x, threadgroup uint4* staged,
      const threadgroup uint4* table1, const threadgroup uint4* table3, int simd, uint lane) {
    if (!TILED) {
      using Dots = RowDots<T, WIDTH, SIMDS, 16, N>;
      threadgroup float* gates = (threadgroup float*)staged;
      threadgroup float* ups = gates + Dots::PARTS * N * 16;
      Dots::template run<Gate, false>(w1, start, 16, x, table1, simd, lane, gates);
      Dots::template run<Up, false>(w3, start, 16, x, table3, simd, lane, ups);
      threadgroup_barrier(mem_flags::mem_threadgroup);
      const int tid = 32 * simd + int(lane);
      if (tid >= 16 * N) return {0.0f, 0.0f, N, 0};
      return {shared_total<Dots::PARTS, 16 * N>(gates, tid),
              shared_total<Dots::PARTS, 16 * N>(ups, tid), tid / 16, tid % 16};
    }

    constexpr int SPANS = WIDTH / 32, BAND = 16 / SIMDS;
    const Planes gates = row_in<Gate, WIDTH>(w1, start + BAND * simd);
    const Planes ups = row_in<Up, WIDTH>(w3, start + BAND * simd);
    Tile sums[2][N * BAND / 2] = {};
    UNROLL_TWICE for (int done = 0; done < SPANS; done += 32) {
      const bool live = SPANS % 32 == 0 || done + int(lane) < SPANS;
      const int span = live ? done + int(lane) : 0;
      Eight<T> input[4 * N];
      UNROLL for (int j = 0; j < 4; ++j) {
        input[j] = Eight<T>::load(staged, 4 * span + (j ^ ((lane >> 1) & 3)));
        if (N == 2) input[4 * N - 4 + j] = load_input<T, T, false>(x, 1, 4 * span + j);
      }
      clear_unless<T, 4 * N>(live, input);
      add_spans<Gate, T, WIDTH, BAND, N>(gates, span, input, table1, sums[0]);
      add_spans<Up, T, WIDTH, BAND, N>(ups, span, input, table3, sums[1]);
    }
    const float gate = row_totals<Gate, T, N * BAND>(sums[0], lane);
    const float up = row_totals<Up, T, N * BAND>(sums[1], lane);
    return {gate, up, int(lane) / BAND, BAND * simd + int(lane) % BAND};
  }
};

}  // namespace dsv4

// ---- kernel body ----
constexpr int WORDS = sizeof(T) / 2, INPUT = WIDTH / 8 * WORDS, SHARES = SIMDS * TOKENS * 16;
constexpr int SECOND = (TABLES - 1) * TABLE / 4;
threadgroup uint4 table[TABLES * TABLE / 4];
// It holds either the token or the partial sums of both matrices.
threadgroup uint4 staged[TILED_EXPERTS && INPUT > SHARES / 2 ? INPUT : SHARES / 2];
#ifdef GUIDE
threadgroup float scores[EXPERTS];
threadgroup uint merits[EXPERTS];
threadgroup uint picked[2];
#endif
threadgroup float* shares = (threadgroup float*)&staged[0];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int first = 16 * threadgroup_position_in_grid.x;
// The shared expert has the most bytes to read, so it starts first.
const int pair = int(threadgroup_position_in_grid.y) - 1;

#ifdef FINDS
if (pair >= 0 && first == 0 && tid == 0) found[pair] = slots[chosen[pair]];
#endif
#ifdef SKIPPED
if (SKIPPED) {
  const int rows = pair < 0 ? COUNT : 1;
  for (int i = tid; i < 16 * rows; i += 32 * SIMDS) {
    const int row = pair < 0 ? i / 16 * (USED + 1) + USED : pair + pair / USED;
    const int at = row * INNER + first + i % 16;
    dsv4::put(hidden, at, INSTEAD);
  }
  return;
}
#endif

if (pair < 0) {
  using Dots = DOTS<T, WIDTH, SIMDS, 16, TOKENS>;
  dsv4::stage_both<SHARED_0, SHARED_1, 32 * SIMDS, SECOND>(
      SHARED_CODEBOOK_0, SHARED_CODEBOOK_1, &table[0], tid);
  ROLLED for (int done = 0; done < COUNT; done += TOKENS) {
    const int tokens = metal::min(COUNT - done, TOKENS);
    const dsv4::Inputs inputs = {
        dsv4::words_of(x + done * WIDTH), tokens, WIDTH / 8, dsv4::words_of(x)};
    if (done > 0) threadgroup_barrier(mem_flags::mem_threadgroup);
    Dots::template run<SHARED_0, false>(
        SHARED_PLANES_0, first, 16, inputs, &table[0], simd, lane, shares);
    Dots::template run<SHARED_1, false>(
        SHARED_PLANES_1, first, 16, inputs, &table[SECOND], simd, lane, shares + SHARES);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (int i = tid; i < 16 * tokens; i += 32 * SIMDS) {
      const float gate = dsv4::shared_total<Dots::PARTS, 16 * TOKENS>(shares, i);
      const float up = dsv4::shared_total<Dots::PARTS, 16 * TOKENS>(shares + SHARES, i);
      const int at = ((done + i / 16) * (USED + 1) + USED) * INNER + first + i % 16;
      dsv4::put(hidden, at, dsv4::swiglu(gate, up, LIMIT));
    }
  }
  return;
}

const int token = pair / USED;
const device uint4* words = dsv4::words_of(x + token * WIDTH);
int partner = -1;
if (TOKENS > 1) {
  uint earlier = 0, next = uint(COUNT * USED);
  for (int other = int(lane); other < COUNT * USED; other += 32) {
    if (chosen[other] != chosen[pair]) continue;
    if (other < pair) ++earlier;
    if (other > pair && uint(other) < next) next = uint(other);
  }
  if (simd_sum(earlier) & 1u) return;
  next = simd_min(next);
  if (next < uint(COUNT * USED)) partner = int(next);
}

// Each lane will read a span of x. Swizzling its four chunks keeps lanes in different banks.
UNROLL for (int done = 0; TILED_EXPERTS && done < INPUT; done += 32 * SIMDS) {
  const int word = done + tid, turn = (word / WORDS >> 3) & 3;
  if (word < INPUT) staged[word ^ (turn * WORDS)] = words[word];
}
dsv4::stage_both<ROUTED_0, ROUTED_1, 32 * SIMDS, SECOND>(
    ROUTED_CODEBOOK_0, ROUTED_CODEBOOK_1, &table[0], tid);

#ifdef GUIDE
const dsv4::Choice mine = dsv4::choose_experts<EXPERTS, USED, 32 * SIMDS, HASHED>(
    logits, GUIDE, SCALE, &scores[0], &merits[0], tid);
if (tid == pair) {
  picked[0] = uint(mine.expert);
  picked[1] = as_type<uint>(mine.weight);
  if (first == 0) chosen[pair] = mine.expert;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
const size_t start = size_t(picked[0]) * INNER + first;
#define GAIN(of) as_type<float>(picked[1])
#else
// Staging a codebook ends in a barrier, which also covers x.
if (TILED_EXPERTS && ROUTED_0::CODEBOOK_WORDS == 0) threadgroup_barrier(mem_flags::mem_threadgroup);
const size_t start = size_t(PLACE(chosen[pair])) * INNER + first;
#define GAIN(of) weights[of]
#endif

// The second token is `stride` chunks after the first.
const dsv4::Inputs inputs = {words, 2, (partner / USED - token) * (WIDTH / 8), words};
using Routed = dsv4::RoutedUp<ROUTED_0, ROUTED_1, T, WIDTH, SIMDS, TILED_EXPERTS>;
#define MULTIPLY(N)                                                                              \
  {                                                                                              \
    const dsv4::GateAndUp own = Routed::template run<N>(                                         \
        ROUTED_PLANES_0, ROUTED_PLANES_1, start, inputs, &staged[0], &table[0], &table[SECOND],  \
        simd, lane);                                                                             \
    const int of = own.token == 0 ? pair : partner;                                              \
    if (own.token < N) {                                                                         \
      const float value = GAIN(of) * dsv4::swiglu(own.gate, own.up, LIMIT);                      \
      dsv4::put(hidden, (of + of / USED) * INNER + first + own.row, value);                      \
    }                                                                                            \
  }
if (TOKENS > 1 && partner >= 0) MULTIPLY(2)
else MULTIPLY(1)
