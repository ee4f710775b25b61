// Routed experts on matrix tiles, for experts_up.metal and experts_down.metal.
//
// A routed expert meets one token, so the lanes of a SIMD group take neighbouring spans of a few
// rows, in one wide read. Only the tile's diagonal is of use, which pays on tensor cores alone.

#include "include/dots.h"

namespace dsv4 {

// A lane past the end of a row loads span 0 like any other, and then clears it with this. With the
// loads under a branch instead, NVIDIA's compiler gave wrong products where registers spilled.
template <typename T, int COUNT>
METAL_FUNC void clear_unless(bool live, thread Eight<T>* x) {
  const Eight<T> zeros = {};
  UNROLL for (int j = 0; j < COUNT; ++j) {
    if (!live) x[j] = zeros;
  }
}

// Add the products of this lane's `span` of ROWS rows, from `first` on, with four chunks of `x`
// for each of TOKENS. Each token has ROWS / 2 of the `sums`.
template <typename F, typename T, int COLUMNS, int ROWS, int TOKENS>
METAL_FUNC void add_spans(
    Planes first, int span, const thread Eight<T>* x, const threadgroup uint4* table,
    thread Tile* sums) {
  typename F::Span spans[ROWS];
  UNROLL for (int r = 0; r < ROWS; ++r) spans[r] = F::fetch(row_in<F, COLUMNS>(first, r), span);
  UNROLL for (int j = 0; j < 4; ++j) {
    UNROLL for (int r = 0; r < ROWS; r += 2) {
      const Left<T> weights = decode_pair<F, T>(spans + r, j, table);
      UNROLL for (int t = 0; t < TOKENS; ++t) {
        multiply_lanes(sums[(t * ROWS + r) / 2], weights, x[4 * t + j]);
      }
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
