// The inner loop of the matrix-vector kernels.
//
// A threadgroup computes 16 rows. A lane takes two of them, `tile_row` and `tile_row + 8`, and the
// four quads of all the SIMD groups share out their spans.

#include "include/blocks.h"

namespace dsv4 {

// Add this lane's share of N rows times TOKENS inputs to `sums[token * N + n]`. Inputs are `stride`
// chunks apart. With NORMED they are first multiplied by `norm`, and their squares are added up.
template <typename F, typename T, int COLUMNS, int SIMDS, int N, int TOKENS, bool NORMED>
METAL_FUNC void add_dots(
    const thread Planes* rows, const device uint4* x, int stride, const device uint4* norm,
    const threadgroup uint4* table, int first_span, thread float* sums, thread float* squares) {
  constexpr int SPANS = COLUMNS / 32, STEP = 4 * SIMDS;
  UNROLL_TWICE for (int done = 0; done < SPANS; done += STEP) {
    const int s = done + first_span;
    if (SPANS % STEP != 0 && s >= SPANS) break;
    typename F::Span spans[N];
    UNROLL for (int n = 0; n < N; ++n) spans[n] = F::fetch(rows[n], s);
    UNROLL for (int j = 0; j < 4; ++j) {
      float weights[N][8], gain[8];
      UNROLL for (int n = 0; n < N; ++n) F::decode(spans[n], j, table, weights[n]);
      if (NORMED) load_chunk<float>(norm, 4 * s + j, gain);
      UNROLL for (int t = 0; t < TOKENS; ++t) {
        float v[8];
        load_chunk<T>(x, t * stride + 4 * s + j, v);
        if (NORMED) squares[t] += sum_of_squares(v);
        UNROLL for (int i = 0; i < 8; ++i) {
          const float value = NORMED ? v[i] * gain[i] : v[i];
          UNROLL for (int n = 0; n < N; ++n) {
            sums[t * N + n] = metal::fma(weights[n][i], value, sums[t * N + n]);
          }
        }
      }
    }
  }
}

// The same for one input and the lane's two rows of each of COUNT matrices.
template <typename F, typename T, int COLUMNS, int SIMDS, int COUNT>
METAL_FUNC void add_row_dots(
    const thread Planes* matrices, size_t upper_row, const device T* x,
    const threadgroup uint4* table, int first_span, thread float* sums) {
  Planes rows[2 * COUNT];
  UNROLL for (int n = 0; n < 2 * COUNT; ++n) {
    rows[n] = row_in<F, COLUMNS>(matrices[n / 2], upper_row + 8 * (n & 1));
  }
  add_dots<F, T, COLUMNS, SIMDS, 2 * COUNT, 1, false>(
      rows, words_of(x), 0, words_of(x), table, first_span, sums, sums);
}

// Leave each SIMD group's total of `sums[n]` at `shares[(8 * n + tile_row) * SIMDS + simd]`.
template <int SIMDS, int N>
METAL_FUNC void share_sums(const thread float* sums, threadgroup float* shares, int simd, uint lane) {
  UNROLL for (int n = 0; n < N; ++n) {
    const float sum = quads_total(sums[n]);
    if (tile_quad(lane) == 0) shares[(8 * n + tile_row(lane)) * SIMDS + simd] = sum;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <int SIMDS>
METAL_FUNC float shared_total(const threadgroup float* shares, int index) {
  float total = 0.0f;
  UNROLL for (int s = 0; s < SIMDS; ++s) total += shares[index * SIMDS + s];
  return total;
}

template <typename T>
METAL_FUNC void put(device T* out, size_t at, float value) {
  out[at] = static_cast<T>(value);
}

}  // namespace dsv4
