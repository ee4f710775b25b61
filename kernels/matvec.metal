// A few tokens times several matrices; see ops/matvec.py.
//
// MATRICES(X) lists X(number, decoder's number, planes, rows, output), and the grid covers their
// rows one matrix after another, ROWS to a threadgroup. DECODERS(X) lists X(number, codebook,
// decoder). There are COUNT tokens, in bundles of up to TOKENS. Neighbouring threadgroups take the
// same rows for different bundles, so that all but the first find the weights in a cache.
//
// With MERGES, x is the parts of one token's split attention, in heads of that width. Each
// threadgroup first does attend_merge.metal's work for the heads of its group.

#include "include/dots.h"
#include "include/merge.h"

// ---- kernel body ----
using Dots = DOTS<T, COLUMNS, SIMDS, ROWS, TOKENS>;
threadgroup uint4 table[TABLE / 4];
threadgroup float shares[Dots::PARTS * TOKENS * ROWS];
threadgroup float factors[TOKENS];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const uint bundles = uint(COUNT + TOKENS - 1) / TOKENS;
const int earlier = TOKENS * int(threadgroup_position_in_grid.x % bundles);
const int group = threadgroup_position_in_grid.y, tokens = metal::min(COUNT - earlier, TOKENS);
#ifdef MERGES
constexpr int HEADS = COLUMNS / MERGES, CHUNKS = MERGES / 8, PIECES = (CHUNKS + 31) / 32;
threadgroup uint4 merged[COLUMNS * sizeof(T) / 16];
ROLLED for (int piece = simd; piece < HEADS * PIECES; piece += SIMDS) {
  const int head = group * HEADS + piece / PIECES, chunk = piece % PIECES * 32 + int(lane);
  float v[8];
  dsv4::merge_chunk<MERGES>(
      x + head * x_shape[3] * (MERGES + 8), x_shape[3], sinks[head], cos_sin, chunk, lane, v);
  if (chunk < CHUNKS) dsv4::store_chunk<T>(&merged[0], piece / PIECES * CHUNKS + chunk, v);
}
threadgroup_barrier(mem_flags::mem_threadgroup);
const dsv4::InputsAt<const threadgroup uint4*> inputs = {&merged[0], 1, 0, dsv4::words_of(x)};
#else
const dsv4::Inputs inputs = {dsv4::words_of(x + (earlier * STACK + group) * COLUMNS), tokens,
                             STACK * COLUMNS / 8, dsv4::words_of(NORM)};
#endif

int first = ROWS * int(threadgroup_position_in_grid.x / bundles);
int which = -1, decoder = 0, count = 0;
dsv4::Planes planes = {};
#define FIND(number, its_decoder, its_planes, its_rows, output) \
  if (which < 0) {                                              \
    count = its_rows;                                           \
    planes = its_planes;                                        \
    decoder = its_decoder;                                      \
    if (first < count) which = number;                          \
    else first -= (count + ROWS - 1) / ROWS * ROWS;             \
  }
MATRICES(FIND)

#define MULTIPLY(number, codebook, ...)                                                  \
  if (decoder == number) {                                                               \
    using F = __VA_ARGS__;                                                               \
    dsv4::stage_codebook<F, 32 * SIMDS>(codebook, &table[0], tid);                       \
    Dots::template run<F, NORMED>(planes, size_t(group) * count + first, count - first,  \
                                  inputs, &table[0], simd, lane, &shares[0]);            \
  }
DECODERS(MULTIPLY)

// The RMSNorm's weight went into the products. Its 1 / RMS is one factor for each token.
for (int token = simd; NORMED && token < tokens; token += SIMDS) {
  float squares = 0.0f;
  UNROLL_TWICE for (int chunk = 0; chunk < COLUMNS / 8; chunk += 32) {
    float v[8] = {};
    const int at = chunk + int(lane);
    if (at < COLUMNS / 8) dsv4::load_chunk<T>(inputs.words, token * inputs.stride + at, v);
    squares += dsv4::sum_of_squares(v);
  }
  squares = simd_sum(squares);
  if (lane == 0) factors[token] = metal::precise::rsqrt(squares / float(COLUMNS) + NORM_EPS);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int i = tid; i < tokens * ROWS; i += 32 * SIMDS) {
  const int token = i / ROWS, row = first + i % ROWS;
  if (row >= count) continue;
  const float value = dsv4::shared_total<Dots::PARTS, TOKENS * ROWS>(&shares[0], i) *
      (NORMED ? factors[token] : 1.0f);
  const size_t at = size_t((earlier + token) * STACK + group) * count + row;
#define WRITE(number, its_decoder, its_planes, its_rows, output) \
  if (which == number) dsv4::put(output, at, value);
  MATRICES(WRITE)
}
