// Many tokens times a matrix or a stack of experts; see ops/matmul.py.
//
// A threadgroup takes up to TOKENS tokens of one expert, 128 columns at a time, and each of its
// SIMD groups 32 rows. Weights are decoded straight into tiles; only x goes through threadgroup
// memory. With PREFETCH, the loads of the next step are issued before the products of this one.

#include "include/dots.h"
#include "include/tiles.h"

// ---- kernel body ----
using F = FORMAT;
constexpr int THREADS = 32 * SIMDS, WORDS = sizeof(T) / 2, OCTETS = TOKENS / 8;
// 20 chunks a token, not 16, keep neighbouring tokens in different banks.
constexpr int STRIDE = 20, CARRIED = TOKENS * 16 / THREADS;
threadgroup uint4 table[TABLE / 4];
threadgroup uint4 staged[TOKENS * STRIDE * WORDS];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, quad = dsv4::tile_quad(lane);
const int tile = threadgroup_position_in_grid.y, rows = ROWS;
const size_t expert = TILE(tile, 0, 0);
const int start = TILE(tile, 1, tile * TOKENS);
const int count = TILE(tile, 2, metal::min(start + TOKENS, x_shape[0])) - start;
if (count <= 0) return;
const int first = (threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup) * 32 +
    dsv4::tile_row(lane);
dsv4::stage_codebook<F, THREADS>(CODEBOOK, &table[0], tid);

dsv4::Planes planes[4];
typename F::Span spans[4], next_spans[4];
UNROLL for (int n = 0; n < 4; ++n) {
  planes[n] = dsv4::row_in<F, COLUMNS>(PLANES, expert * rows + metal::min(first + 8 * n, rows - 1));
  if (PREFETCH) next_spans[n] = F::fetch(planes[n], quad);
}

// A thread copies the same chunk of every (THREADS / 16)th token. A lane decodes a whole span of
// the weights, so x is transposed to match: chunk j of span q is stored at place 4 j + q.
const int token = tid >> 4, chunk = tid & 15, place = 4 * (chunk & 3) + (chunk >> 2);
uint sources[CARRIED];
UNROLL for (int i = 0; i < CARRIED; ++i) {
  const int pair = PAIR(start + metal::min(token + i * (THREADS / 16), count - 1));
  sources[i] = (uint(pair / REPEATS) * (COLUMNS / 8) + chunk) * WORDS;
}
uint4 carried[CARRIED * WORDS];
#define CARRY(step)                                                                            \
  UNROLL for (int i = 0; i < CARRIED * WORDS; ++i) {                                           \
    carried[i] = dsv4::make_words(0, 0, 0, 0);                                                 \
    if (token + i / WORDS * (THREADS / 16) < count) {                                          \
      carried[i] = dsv4::words_of(x)[sources[i / WORDS] + 16 * (step) * WORDS + i % WORDS];    \
    }                                                                                          \
  }
if (PREFETCH) { CARRY(0) }

#define MULTIPLY(octets)                                                                       \
  UNROLL for (int j = 0; j < 4; ++j) {                                                         \
    const dsv4::Left<T> weights[2] = {dsv4::decode_pair<F, T>(spans, j, &table[0]),            \
                                      dsv4::decode_pair<F, T>(spans + 2, j, &table[0])};       \
    UNROLL for (int pair = 0; pair < octets && pair < OCTETS; pair += 2) {                     \
      if (!PREFETCH && 8 * pair >= count) continue;                                            \
      UNROLL for (int o = pair; o < pair + (octets > 1 ? 2 : 1); ++o) {                        \
        const dsv4::Right<T> inputs =                                                          \
            dsv4::load_right<T>(&staged[0], 8 * o * STRIDE + 4 * j, STRIDE, lane);             \
        UNROLL for (int m = 0; m < 2; ++m) dsv4::multiply_add(sums[o][m], weights[m], inputs); \
      }                                                                                        \
    }                                                                                          \
  }

const int last = metal::max(rows - 1 - first, 0);
dsv4::Tile sums[OCTETS][2] = {};
for (int step = 0; step < COLUMNS / 128; ++step) {
  if (!PREFETCH) { CARRY(step) }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (int i = 0; i < CARRIED * WORDS; ++i) {
    staged[((token + i / WORDS * (THREADS / 16)) * STRIDE + place) * WORDS + i % WORDS] =
        carried[i];
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  UNROLL for (int n = 0; n < 4; ++n) {
    // An offset from the first row takes fewer registers than a pointer to each does.
    const dsv4::Planes row = dsv4::row_in<F, COLUMNS>(planes[0], metal::min(8 * n, last));
    if (PREFETCH) spans[n] = next_spans[n];
    else spans[n] = F::fetch(row, 4 * step + quad);
  }
  if (PREFETCH && step + 1 < COLUMNS / 128) {
    CARRY(step + 1)
    UNROLL for (int n = 0; n < 4; ++n) next_spans[n] = F::fetch(planes[n], 4 * (step + 1) + quad);
  }
  // With registers to spare, one branch here and none inside lets decoding overlap multiplying.
  if (!PREFETCH || (OCTETS > 6 && count > 48)) MULTIPLY(8)
  else if (OCTETS > 4 && count > 32) MULTIPLY(6)
  else if (OCTETS > 2 && count > 16) MULTIPLY(4)
  else if (OCTETS > 2 || count > 8) MULTIPLY(2)
  else MULTIPLY(1)
}

const float unit = dsv4::unit_of<F, T>();
UNROLL for (int o = 0; o < OCTETS; ++o) {
  UNROLL for (int n = 0; n < 2; ++n) {
    if (8 * o + 2 * quad + n >= count) continue;
    const size_t at = size_t(PAIR(start + 8 * o + 2 * quad + n)) * rows;
    UNROLL for (int m = 0; m < 2; ++m) {
      const int row = first + 16 * m;
      if (row < rows) dsv4::put(out, at + row, unit * sums[o][m].upper[n]);
      if (row + 8 < rows) dsv4::put(out, at + row + 8, unit * sums[o][m].lower[n]);
    }
  }
}
