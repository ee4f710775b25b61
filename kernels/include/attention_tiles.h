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

// The eight chunks that a lane takes of 32 rows, still packed.
template <typename T>
struct Packed {
  uint words[8][2 * sizeof(T)];
};

// As keys, chunk 4m + 2j + n is the lane's part of half n of tile 2m + j, which has half m of the
// rows and half j of the channels. As values, the lane takes chunk `tile_row` of eight rows.
template <typename T, typename Rows, bool AS_VALUES, bool TAIL>
METAL_FUNC void fetch_chunks(
    Sources sources, int code, int simd, uint lane, thread Packed<T>& out) {
  UNROLL for (int r = 0; r < (AS_VALUES ? 8 : 4); ++r) {
    const int which = AS_VALUES ? 8 * tile_quad(lane) + r : 8 * r + tile_row(lane);
    const device uchar* row = row_of<Rows>(sources, code, which);
    if (AS_VALUES) Rows::template fetch<TAIL>(row, 8 * simd + tile_row(lane), out.words[r]);
    UNROLL for (int j = 0; j < (AS_VALUES ? 0 : 2); ++j) {
      const int chunk = 8 * simd + 4 * j + tile_quad(lane);
      Rows::template fetch<TAIL>(row, chunk, out.words[(4 * (r / 2) + 2 * j + r % 2) % 8]);
    }
  }
}

// In tile m of the values, a lane has channels 2m and 2m + 1 of its chunk, for eight rows.
template <typename T, typename Rows, bool AS_VALUES, bool TAIL>
METAL_FUNC void unpack_chunks(const thread Packed<T>& packed, thread Left<T>* out) {
  float all[64];
  UNROLL for (int r = 0; r < 8; ++r) {
    float v[8];
    Rows::template unpack<TAIL>(packed.words[r], v);
    UNROLL for (int i = 0; i < 8; ++i) all[AS_VALUES ? 8 * i + r : 8 * r + i] = v[i];
  }
  UNROLL for (int m = 0; m < 4; ++m) out[m] = make_left<T>(all + 16 * m, all + 16 * m + 8);
}

// Rows of the window, or else compressed ones, which may have another format.
template <typename T, typename Rows, typename Pooled, bool MIXED, bool AS_VALUES>
struct RowTiles {
  // V4's FP8 rows leave their RoPE channels unquantised, and those are the last SIMD group's.
  static METAL_FUNC bool in_tail(int simd) {
    return Rows::PLAIN_TAIL && simd == Rows::WIDTH / 64 - 1;
  }

  static METAL_FUNC void fetch(
      Sources sources, int code, bool in_window, int simd, uint lane, thread Packed<T>& out) {
    static_assert(!MIXED || !Pooled::PLAIN_TAIL, "only the window's format may have a tail");
    if (MIXED && !in_window) {
      fetch_chunks<T, Pooled, AS_VALUES, false>(sources, code, simd, lane, out);
    } else if (in_tail(simd)) {
      fetch_chunks<T, Rows, AS_VALUES, true>(sources, code, simd, lane, out);
    } else {
      fetch_chunks<T, Rows, AS_VALUES, false>(sources, code, simd, lane, out);
    }
  }

  static METAL_FUNC void unpack(
      const thread Packed<T>& packed, bool in_window, int simd, thread Left<T>* out) {
    if (MIXED && !in_window) unpack_chunks<T, Pooled, AS_VALUES, false>(packed, out);
    else if (in_tail(simd)) unpack_chunks<T, Rows, AS_VALUES, true>(packed, out);
    else unpack_chunks<T, Rows, AS_VALUES, false>(packed, out);
  }
};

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

// The layout of unpacked values, except that row n is at `transposed_place(n)`.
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
