// The inner loop of the matrix-vector kernels.
//
// A threadgroup computes N tiles of 16 rows, for up to 8 tokens. Its SIMD groups share out the
// columns, 128 at a time, and each quad of lanes decodes one span of those.

#include "include/blocks.h"

namespace dsv4 {

// The tokens that multiply a matrix.
struct Inputs {
  const device uint4* words;
  int count;
  // Chunks from one token to the next.
  int stride;
  // Factors for the columns, if the product is NORMED.
  const device uint4* gains;
};

template <typename T, typename Out, bool NORMED>
METAL_FUNC Eight<Out> load_input(Inputs x, int token, int chunk) {
  const int at = metal::min(token, x.count - 1) * x.stride + chunk;
  if (!NORMED && sizeof(T) == sizeof(Out)) return Eight<Out>::load(x.words, at);
  float v[8], gain[8];
  load_chunk<T>(x.words, at, v);
  if (NORMED) {
    load_chunk<float>(x.gains, chunk, gain);
    UNROLL for (int i = 0; i < 8; ++i) v[i] *= gain[i];
  }
  return Eight<Out>::of(v);
}

template <typename F, typename T>
METAL_FUNC Left<T> decode_pair(
    const thread typename F::Span* spans, int j, const threadgroup uint4* table) {
  return {F::template decode<T>(spans[0], j, table), F::template decode<T>(spans[1], j, table)};
}

// `sum` plus the dot product of two chunks. What depends on `x` alone is shared between rows.
METAL_FUNC float add_dot(const thread Codes& codes, const thread Eight<float>& x, float sum) {
  float dot = codes.v[0] * (x.v[0] * codes.place[0]), total = x.v[0];
  UNROLL for (int i = 1; i < 8; ++i) {
    dot = metal::fma(codes.v[i], x.v[i] * codes.place[i], dot);
    total += x.v[i];
  }
  return metal::fma(dot, codes.scale, codes.biased ? metal::fma(total, codes.bias, sum) : sum);
}

// Add to each tile the product of its two spans, this lane's share of 128 columns from `first` on.
template <bool TILED>
struct Dots {
  template <typename F, typename T, int N, bool NORMED>
  static METAL_FUNC void add(
      const thread typename F::Span* spans, Inputs x, int first, const threadgroup uint4* table,
      uint lane, thread Tile* sums) {
    UNROLL for (int j = 0; j < 4; ++j) {
      Eight<T> columns[RIGHT_COLUMNS];
      UNROLL for (int n = 0; n < RIGHT_COLUMNS; ++n) {
        const int chunk = 4 * (first + right_chunk(lane)) + j;
        columns[n] = load_input<T, T, NORMED>(x, right_column(lane) + n, chunk);
      }
      const Right<T> right = make_right(columns, lane);
      UNROLL for (int n = 0; n < N; ++n) {
        multiply_add(sums[n], decode_pair<F, T>(spans + 2 * n, j, table), right);
      }
    }
  }

  static METAL_FUNC float total(float sum) { return sum; }
};

// One token without tiles. The quads of a row each keep a part of its sum, in column 0.
template <>
struct Dots<false> {
  template <typename F, typename T, int N, bool NORMED>
  static METAL_FUNC void add(
      const thread typename F::Span* spans, Inputs x, int first, const threadgroup uint4* table,
      uint lane, thread Tile* sums) {
    UNROLL for (int j = 0; j < 4; ++j) {
      const Eight<float> input =
          load_input<T, float, NORMED>(x, 0, 4 * (first + tile_quad(lane)) + j);
      UNROLL for (int n = 0; n < N; ++n) {
        const Left<Codes> pair = decode_pair<F, Codes>(spans + 2 * n, j, table);
        sums[n].upper[0] = add_dot(pair.upper.codes, input, sums[n].upper[0]);
        sums[n].lower[0] = add_dot(pair.lower.codes, input, sums[n].lower[0]);
      }
    }
  }

  static METAL_FUNC float total(float sum) { return quads_total(sum); }
};

// This SIMD group's share of the products. `rows` are the lane's two rows of each tile.
template <typename F, typename T, int COLUMNS, int SIMDS, int N, bool TILED, bool NORMED>
METAL_FUNC void tile_dots(
    const thread Planes* rows, Inputs x, const threadgroup uint4* table, int simd, uint lane,
    thread Tile* sums) {
  constexpr int SPANS = COLUMNS / 32, STEP = 4 * SIMDS;
  UNROLL for (int n = 0; n < N; ++n) sums[n] = Tile{};
  UNROLL_TWICE for (int done = 0; done < SPANS; done += STEP) {
    const int first = done + 4 * simd;
    if (SPANS % STEP != 0 && first >= SPANS) break;
    typename F::Span spans[2 * N];
    UNROLL for (int n = 0; n < 2 * N; ++n) spans[n] = F::fetch(rows[n], first + tile_quad(lane));
    Dots<TILED>::template add<F, T, N, NORMED>(spans, x, first, table, lane, sums);
  }
  const float unit = TILED ? unit_of<F, T>() : 1.0f;
  UNROLL for (int i = 0; i < 2 * N; ++i) {
    sums[i / 2].upper[i % 2] *= unit;
    sums[i / 2].lower[i % 2] *= unit;
  }
}

// Leave each SIMD group's sums at `shares[(simd * TOKENS + token) * 16 * N + row]`.
template <int N, int TOKENS, bool TILED>
METAL_FUNC void share_sums(
    const thread Tile* sums, threadgroup float* shares, int simd, uint lane) {
  UNROLL for (int n = 0; n < N; ++n) {
    UNROLL for (int c = 0; c < (TOKENS > 1 ? 2 : 1); ++c) {
      const float upper = Dots<TILED>::total(sums[n].upper[c]);
      const float lower = Dots<TILED>::total(sums[n].lower[c]);
      const int token = 2 * tile_quad(lane) + c;
      if (token >= TOKENS) continue;
      shares[((simd * TOKENS + token) * N + n) * 16 + tile_row(lane)] = upper;
      shares[((simd * TOKENS + token) * N + n) * 16 + tile_row(lane) + 8] = lower;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
}

template <int SIMDS, int STRIDE>
METAL_FUNC float shared_total(const threadgroup float* shares, int index) {
  float total = 0.0f;
  UNROLL for (int s = 0; s < SIMDS; ++s) total += shares[s * STRIDE + index];
  return total;
}

template <typename T>
METAL_FUNC void put(device T* out, size_t at, float value) {
  out[at] = static_cast<T>(value);
}

}  // namespace dsv4
