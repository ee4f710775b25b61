// The inner loops of experts_up.metal and experts_down.metal.
//
// The shared expert is decoded once for all the tokens, in tiles. A routed expert meets one token,
// so there the lanes of a SIMD group take neighbouring spans of a few rows, in one wide read.

#include "include/dots.h"

namespace dsv4 {

// The products of `x` with 16 rows from `first` on of each of N matrices, left as by `share_sums`.
template <typename F, typename T, int COLUMNS, int SIMDS, int N, int TOKENS, bool TILED>
METAL_FUNC void shared_dots(
    const thread Planes* matrices, int first, Inputs x, const threadgroup uint4* table, int simd,
    uint lane, threadgroup float* shares) {
  Planes rows[2 * N];
  UNROLL for (int n = 0; n < 2 * N; ++n) {
    rows[n] = row_in<F, COLUMNS>(matrices[n / 2], first + tile_row(lane) + 8 * (n & 1));
  }
  Tile sums[N];
  tile_dots<F, T, COLUMNS, SIMDS, N, TILED, false>(rows, x, table, simd, lane, sums);
  share_sums<N, TOKENS, TILED>(sums, shares, simd, lane);
}

// Add the products of this lane's `span` of ROWS rows, from `first` on, with four chunks of `x`.
template <typename F, typename T, int COLUMNS, int ROWS>
METAL_FUNC void add_spans(
    Planes first, int span, const thread Eight<T>* x, const threadgroup uint4* table,
    thread Tile* sums) {
  typename F::Span spans[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) spans[r] = F::fetch(row_in<F, COLUMNS>(first, r), span);
  UNROLL for (int j = 0; j < 4; ++j) {
    UNROLL for (int r = 0; r < ROWS; r += 2) {
      multiply_lanes(sums[r / 2], decode_pair<F, T>(spans + r, j, table), x[j]);
    }
  }
}

// Lane r gets the whole product of row r.
template <typename F, typename T, int ROWS>
METAL_FUNC float row_totals(const thread Tile* sums, uint lane) {
  float mine = 0.0f;
  UNROLL for (int r = 0; r < ROWS; ++r) {
    const float total = simd_sum(lane_share((r & 1) ? sums[r / 2].lower : sums[r / 2].upper, lane));
    if (int(lane) == r) mine = total;
  }
  return mine * unit_of<F, T>();
}

}  // namespace dsv4
