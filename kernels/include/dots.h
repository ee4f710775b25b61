// The inner loops of the matrix-vector kernels: TileDots on matrix tiles, and RowDots without.
//
// Both multiply ROWS rows of a matrix by up to TOKENS tokens, with a threadgroup of SIMDS SIMD
// groups. The columns are split into PARTS, and `run` leaves each part's sum at
// `shares[(part * TOKENS + token) * ROWS + row]`. After a barrier, `shared_total` adds them up.
//
// `run` takes the rows from `first` on. Only `rows` of them exist; the rest repeat the last.

#include "include/blocks.h"

namespace dsv4 {

// The tokens that multiply a matrix. P points to uint4, in any address space.
template <typename P>
struct InputsAt {
  P words;
  int count;
  // Chunks from one token to the next.
  int stride;
  // The RMSNorm weight, if the product is NORMED.
  const device uint4* gains;
};

typedef InputsAt<const device uint4*> Inputs;

template <typename T, typename Out, bool NORMED, typename X>
METAL_FUNC Eight<Out> load_input(X x, int token, int chunk) {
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

// A step takes 128 columns, in which each of the four lanes that share a row decodes one span.
template <typename T, int COLUMNS, int SIMDS, int ROWS, int TOKENS>
struct TileDots {
  enum { PARTS = SIMDS };

  template <typename F, bool NORMED, typename X>
  static METAL_FUNC void run(
      Planes matrix, size_t first, int rows, X x, const threadgroup uint4* table, int simd,
      uint lane, threadgroup float* shares) {
    constexpr int TILES = ROWS / 16, SPANS = COLUMNS / 32, STEP = 4 * SIMDS;
    Planes planes[2 * TILES];
    UNROLL for (int n = 0; n < 2 * TILES; ++n) {
      planes[n] = row_in<F, COLUMNS>(matrix, first + metal::min(tile_row(lane) + 8 * n, rows - 1));
    }
    Tile sums[TILES] = {};
    UNROLL_TWICE for (int done = 0; done < SPANS; done += STEP) {
      const int span = done + 4 * simd;
      if (SPANS % STEP != 0 && span >= SPANS) break;
      typename F::Span spans[2 * TILES];
      UNROLL for (int n = 0; n < 2 * TILES; ++n) {
        spans[n] = F::fetch(planes[n], span + tile_quad(lane));
      }
      UNROLL for (int j = 0; j < 4; ++j) {
        Eight<T> columns[RIGHT_COLUMNS];
        UNROLL for (int n = 0; n < RIGHT_COLUMNS; ++n) {
          const int chunk = 4 * (span + right_chunk(lane)) + j;
          columns[n] = load_input<T, T, NORMED>(x, right_column(lane) + n, chunk);
        }
        const Right<T> right = make_right(columns, lane);
        UNROLL for (int n = 0; n < TILES; ++n) {
          multiply_add(sums[n], decode_pair<F, T>(spans + 2 * n, j, table), right);
        }
      }
    }
    UNROLL for (int c = 0; c < (TOKENS > 1 ? 2 : 1); ++c) {
      const int token = 2 * tile_quad(lane) + c;
      if (token >= TOKENS) continue;
      UNROLL for (int n = 0; n < TILES; ++n) {
        const int at = (simd * TOKENS + token) * ROWS + 16 * n + tile_row(lane);
        shares[at] = sums[n].upper[c] * unit_of<F, T>();
        shares[at + 8] = sums[n].lower[c] * unit_of<F, T>();
      }
    }
  }
};

// Add to `sums[token * BAND + r]` the product of one span of row r with the four chunks of that
// token from `chunk` on. Rows after `last` repeat it.
template <typename F, typename T, int COLUMNS, int BAND, int TOKENS, bool NORMED, typename X>
METAL_FUNC void add_span_dots(
    Planes band, int last, int span, X x, int chunk, const threadgroup uint4* table,
    thread float* sums) {
  typename F::Span spans[BAND];
  UNROLL for (int r = 0; r < BAND; ++r) {
    spans[r] = F::fetch(row_in<F, COLUMNS>(band, metal::min(r, last)), span);
  }
  UNROLL for (int j = 0; j < 4; ++j) {
    Eight<float> inputs[TOKENS];
    UNROLL for (int t = 0; t < TOKENS; ++t) {
      inputs[t] = load_input<T, float, NORMED>(x, t, chunk + j);
    }
    UNROLL for (int r = 0; r < BAND; ++r) {
      const Eight<Codes> weights = F::template decode<Codes>(spans[r], j, table);
      UNROLL for (int t = 0; t < TOKENS; ++t) {
        sums[t * BAND + r] = add_dot(weights.codes, inputs[t], sums[t * BAND + r]);
      }
    }
  }
}

// A SIMD group takes a band of up to four rows, and its lanes take neighbouring spans of those.
template <typename T, int COLUMNS, int SIMDS, int ROWS, int TOKENS>
struct RowDots {
  enum { BAND = ROWS < 4 ? ROWS : 4, BANDS = ROWS / BAND, PARTS = SIMDS / BANDS };

  template <typename F, bool NORMED, typename X>
  static METAL_FUNC void run(
      Planes matrix, size_t first, int rows, X x, const threadgroup uint4* table, int simd,
      uint lane, threadgroup float* shares) {
    const int row = int(uint(simd) % BANDS) * BAND, part = int(uint(simd) / BANDS);
    const int start = metal::min(row, rows - 1);
    const Planes band = row_in<F, COLUMNS>(matrix, first + start);
    float sums[TOKENS * BAND] = {};
    ROLLED for (int span = 32 * part + int(lane); span < COLUMNS / 32; span += 32 * PARTS) {
      add_span_dots<F, T, COLUMNS, BAND, TOKENS, NORMED>(
          band, rows - 1 - start, span, x, 4 * span, table, sums);
    }
    UNROLL for (int i = 0; i < TOKENS * BAND; ++i) {
      const float total = simd_sum(sums[i]);
      if (lane == 0) shares[(part * TOKENS + i / BAND) * ROWS + row + i % BAND] = total;
    }
  }
};

template <int PARTS, int STRIDE>
METAL_FUNC float shared_total(const threadgroup float* shares, int index) {
  float total = 0.0f;
  UNROLL for (int part = 0; part < PARTS; ++part) total += shares[part * STRIDE + index];
  return total;
}

template <typename T>
METAL_FUNC void put(device T* out, size_t at, float value) {
  out[at] = static_cast<T>(value);
}

}  // namespace dsv4
