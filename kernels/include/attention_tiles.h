// Gets 32 KV rows from the packed cache into the tiles of attend.metal.
//
// A row is both key and value. Scores sum over its channels and the output sums over rows, so the
// two products need the same numbers in transposed layouts. A SIMD group handles 64 channels.

#include "include/rows.h"
#include "include/tiles.h"

namespace dsv4 {

// The two buffers that one pass reads. Each lane names one row by a `code`: its index in `near`, or
// `limit` plus its index in `far`.
struct Sources {
  const device uchar* near;
  const device uchar* far;
  int limit;
};

// The address of the row that `lane` names.
template <typename Rows>
METAL_FUNC const device uchar* row_of(Sources sources, int code, int lane) {
  const int n = simd_shuffle(code, ushort(lane));
  return n < sources.limit ? sources.near + size_t(n) * Rows::BYTES
                           : sources.far + size_t(n - sources.limit) * Rows::BYTES;
}

// As keys: tile 2m + j is half m of the rows and half j of the channels.
template <typename T, typename Rows, bool TAIL>
METAL_FUNC void load_keys(Sources sources, int code, int simd, uint lane, thread Left<T>* out) {
  UNROLL for (int m = 0; m < 2; ++m) {
    const device uchar* upper = row_of<Rows>(sources, code, 16 * m + tile_row(lane));
    const device uchar* lower = row_of<Rows>(sources, code, 16 * m + 8 + tile_row(lane));
    UNROLL for (int j = 0; j < 2; ++j) {
      float v[16];
      Rows::template load<TAIL>(upper, 8 * simd + 4 * j + tile_quad(lane), v);
      Rows::template load<TAIL>(lower, 8 * simd + 4 * j + tile_quad(lane), v + 8);
      out[2 * m + j] = make_left<T>(v, v + 8);
    }
  }
}

// As values: in tile m, a lane has channels 2m and 2m + 1 of chunk `tile_row`, for eight rows.
template <typename T, typename Rows, bool TAIL>
METAL_FUNC void load_values(Sources sources, int code, int simd, uint lane, thread Left<T>* out) {
  float transposed[64];
  UNROLL for (int r = 0; r < 8; ++r) {
    float v[8];
    const device uchar* row = row_of<Rows>(sources, code, 8 * tile_quad(lane) + r);
    Rows::template load<TAIL>(row, 8 * simd + tile_row(lane), v);
    UNROLL for (int i = 0; i < 8; ++i) transposed[8 * i + r] = v[i];
  }
  UNROLL for (int m = 0; m < 4; ++m) {
    out[m] = make_left<T>(transposed + 16 * m, transposed + 16 * m + 8);
  }
}

template <typename T, typename Rows, bool AS_VALUES>
METAL_FUNC void load_rows(Sources sources, int code, int simd, uint lane, thread Left<T>* out) {
  // V4's FP8 rows leave their RoPE channels unquantised, and those are the last SIMD group's.
  const bool tail = Rows::PLAIN_TAIL && simd == Rows::WIDTH / 64 - 1;
  if (AS_VALUES && tail) load_values<T, Rows, true>(sources, code, simd, lane, out);
  if (AS_VALUES && !tail) load_values<T, Rows, false>(sources, code, simd, lane, out);
  if (!AS_VALUES && tail) load_keys<T, Rows, true>(sources, code, simd, lane, out);
  if (!AS_VALUES && !tail) load_keys<T, Rows, false>(sources, code, simd, lane, out);
}

// Values can also be made from the keys, without decoding the rows again. Chunk c of tile rows 2q
// and 2q + 1 then moves to the lane with tile row c and quad q, in two shuffles. A lane sends one
// of its two chunks in each, in the order that lets every lane receive in both.
struct Exchange {
  ushort first_source;
  ushort second_source;
  bool sends_late_chunk_first;
  bool gets_odd_row_first;
};

// `lanes[4 * row + quad]` is the lane that has that tile row and quad.
METAL_FUNC Exchange plan_exchange(const threadgroup int* lanes, uint lane) {
  const int row = tile_row(lane), quad = tile_quad(lane);
  const int first = 4 * (2 * quad + (row >> 2)) + (row & 3);
  return {ushort(lanes[first]), ushort(lanes[first ^ 4]), (row & 1) != 0, row >= 4};
}

// Sends a word of each of this lane's chunks. Gives that word of the even row, then of the odd.
template <typename Word>
METAL_FUNC void exchange(Exchange plan, Word early, Word late, thread Word* out) {
  const Word first = simd_shuffle(plan.sends_late_chunk_first ? late : early, plan.first_source);
  const Word second = simd_shuffle(plan.sends_late_chunk_first ? early : late, plan.second_source);
  out[0] = plan.gets_odd_row_first ? second : first;
  out[1] = plan.gets_odd_row_first ? first : second;
}

// Fills places 2n and 2n + 1 of every chunk of the values, from one key row's two chunks.
METAL_FUNC void spread_rows(
    Exchange plan, Eight<float> early, Eight<float> late, int n, thread Left<float>* values) {
  UNROLL for (int m = 0; m < 4; ++m) {
    exchange<float>(plan, early.v[2 * m], late.v[2 * m], values[m].upper.v + 2 * n);
    exchange<float>(plan, early.v[2 * m + 1], late.v[2 * m + 1], values[m].lower.v + 2 * n);
  }
}

METAL_FUNC void spread_rows(
    Exchange plan, Eight<Bfloat> early, Eight<Bfloat> late, int n, thread Left<Bfloat>* values) {
  UNROLL for (int m = 0; m < 4; ++m) {
    uint pair[2];
    exchange<uint>(plan, early.words[m], late.words[m], pair);
    values[m].upper.words[n] = (pair[0] & 0xffffu) | (pair[1] << 16);
    values[m].lower.words[n] = (pair[0] >> 16) | (pair[1] & 0xffff0000u);
  }
}

// The layout of `load_values`, except that row n is at `transposed_place(n)`.
template <typename T>
METAL_FUNC void transpose_keys(Exchange plan, const thread Left<T>* keys, thread Left<T>* values) {
  UNROLL for (int m = 0; m < 2; ++m) {
    spread_rows(plan, keys[2 * m].upper, keys[2 * m + 1].upper, 2 * m, values);
    spread_rows(plan, keys[2 * m].lower, keys[2 * m + 1].lower, 2 * m + 1, values);
  }
}

METAL_FUNC int transposed_place(int n) {
  return 4 * (n & 6) + 2 * (n >> 3) + (n & 1);
}

}  // namespace dsv4
