// Mixed attention; see ops/attend.py.
//
// A threadgroup takes BLOCK heads of one token and passes over its rows 32 at a time: first the
// window, then the compressed rows, in one online softmax. Each SIMD group owns 64 of a row's
// values, which it decodes from the packed cache straight into tiles. Only partial scores and the
// softmax weights go through threadgroup memory.

#include "include/rows.h"
#include "include/tiles.h"

namespace dsv4 {

// Where the rows of one pass are. A lane's `code` is its row's number in `near`, or `limit` plus
// its number in `far`.
struct Sources {
  const device uchar* near;
  const device uchar* far;
  int limit;
};

template <typename Rows>
METAL_FUNC const device uchar* row_of(Sources sources, int code, int lane) {
  const int n = simd_shuffle(code, ushort(lane));
  return n < sources.limit ? sources.near + size_t(n) * Rows::BYTES
                           : sources.far + size_t(n - sources.limit) * Rows::BYTES;
}

// The 32 rows x 64 values of this SIMD group, as [row half][value half].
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

// The same, transposed: a lane's rows in tile m are values 2m and 2m + 1 of chunk `tile_row`.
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

template <typename T, typename Rows, bool TRANSPOSED>
METAL_FUNC void load_rows(Sources sources, int code, int simd, uint lane, thread Left<T>* out) {
  // Only V4's packed rows keep their tail in another way.
  const bool tail = Rows::ODD_TAIL && simd == Rows::WIDTH / 64 - 1;
  if (TRANSPOSED && tail) load_values<T, Rows, true>(sources, code, simd, lane, out);
  if (TRANSPOSED && !tail) load_values<T, Rows, false>(sources, code, simd, lane, out);
  if (!TRANSPOSED && tail) load_keys<T, Rows, true>(sources, code, simd, lane, out);
  if (!TRANSPOSED && !tail) load_keys<T, Rows, false>(sources, code, simd, lane, out);
}

}  // namespace dsv4

// ---- kernel body ----
using Rows = ROWS;
using Pooled = POOLED;
constexpr int WIDTH = Rows::WIDTH, CHUNKS = WIDTH / 8, OCTETS = BLOCK / 8, WORDS = sizeof(T) / 2;
constexpr int WINDOW_PASSES = (WINDOW + 31) / 32;
// 36, not 32, keeps neighbouring heads in different banks.
threadgroup float partial[SIMDS * BLOCK][36];
threadgroup uint4 tails[BLOCK * 8 * WORDS];
threadgroup uint4 weights[BLOCK * 4 * WORDS];
threadgroup float factors[BLOCK];
threadgroup float peaks[BLOCK];
threadgroup float totals[BLOCK];
threadgroup float decays[BLOCK];

const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int row = dsv4::tile_row(lane), quad = dsv4::tile_quad(lane);
const bool tail = simd == SIMDS - 1;
const size_t b = threadgroup_position_in_grid.z;
const int in_query = threadgroup_position_in_grid.x / (HEADS / BLOCK);
const int first_head = threadgroup_position_in_grid.x % (HEADS / BLOCK) * BLOCK;
const int part = threadgroup_position_in_grid.y, parts = threadgroups_per_grid.y;
const size_t token = b * q_shape[1] + in_query;
const int in_chunk = new_kv_shape[1] - q_shape[1] + in_query;
const int offset = cursor[2 * b], position = offset + in_chunk;
const int complete =
    RATIO ? metal::min((position + 1) / (RATIO ? RATIO : 1), compressed_shape[1]) : 0;
// Picks are listed before the -1s that pad them.
const int extra = PICKED ? metal::min(PICKED, complete) : complete;
const device uint4* heads = dsv4::words_of(q + (token * HEADS + first_head) * WIDTH);

// A head's RMS norm becomes a factor on its scores, so only its rotary tail needs rewriting.
UNROLL for (int n = 0; n < (BLOCK + SIMDS - 1) / SIMDS; ++n) {
  const int h = simd + n * SIMDS;
  if (h >= BLOCK) continue;
  float squares = 0.0f;
  UNROLL for (int c = 0; c < CHUNKS; c += 32) {
    const int chunk = c + int(lane);
    if (chunk >= CHUNKS) continue;
    float v[8];
    dsv4::load_chunk<T>(heads, h * CHUNKS + chunk, v);
    squares += dsv4::sum_of_squares(v);
    if (chunk >= CHUNKS - 8) {
      dsv4::rotate(v, cos_sin + 64 * token, chunk - (CHUNKS - 8), 1.0f);
      dsv4::store_chunk<T>(&tails[0], 8 * h + chunk - (CHUNKS - 8), v);
    }
  }
  squares = simd_sum(squares);
  if (lane == 0) {
    factors[h] = metal::precise::rsqrt(NORMED ? squares + float(WIDTH) * NORM_EPS : float(WIDTH));
    // The sink starts the softmax, unless parts are merged later. No peak is ever -inf.
    peaks[h] = SPLIT ? -1e30f : metal::max(sinks[first_head + h], -1e30f);
    totals[h] = SPLIT ? 0.0f : 1.0f;
  }
}
threadgroup_barrier(mem_flags::mem_threadgroup);

dsv4::Right<T> queries[OCTETS][2];
UNROLL for (int o = 0; o < OCTETS; ++o) {
  UNROLL for (int j = 0; j < 2; ++j) {
    queries[o][j] = tail ? dsv4::load_right<T>(&tails[0], 64 * o + 4 * j, 8, lane)
                         : dsv4::load_right<T>(
                               heads, 8 * o * CHUNKS + 8 * simd + 4 * j, CHUNKS, lane);
  }
}

dsv4::Tile sums[OCTETS][4] = {};
for (int pass = part; pass < WINDOW_PASSES + (extra + 31) / 32; pass += parts) {
  // Each lane locates one row. A lane without one points at any that is sound, and weighs it 0.
  const bool in_window = pass < WINDOW_PASSES;
  const int entry = 32 * (in_window ? pass : pass - WINDOW_PASSES) + int(lane);
  dsv4::Sources sources;
  sources.far = (const device uchar*)new_kv + b * new_kv_shape[1] * Rows::BYTES;
  sources.limit = in_window ? SLOTS : compressed_shape[1];
  sources.near = (in_window ? (const device uchar*)ring : (const device uchar*)compressed) +
      b * sources.limit * (in_window ? int(Rows::BYTES) : int(Pooled::BYTES));
  int code = -1;
  if (in_window) {
    const int then = position - entry;
    if (entry < WINDOW && then >= (RINGLESS ? offset : 0)) {
      code = then < offset ? then % SLOTS : SLOTS + then - offset;
    }
  } else if (entry < extra) {
    code = PICKED ? PICK(token * PICKED + entry) : entry;
  }
  const int hidden = code < 0 ? 1 : 0;
  if (hidden) code = in_window ? SLOTS + in_chunk : 0;

  dsv4::Left<T> rows[4];
  if (MIXED && !in_window) {
    dsv4::load_rows<T, Pooled, false>(sources, code, simd, lane, rows);
  } else {
    dsv4::load_rows<T, Rows, false>(sources, code, simd, lane, rows);
  }
  UNROLL for (int o = 0; o < OCTETS; ++o) {
    UNROLL for (int m = 0; m < 2; ++m) {
      dsv4::Tile scores = {};
      UNROLL for (int j = 0; j < 2; ++j) dsv4::multiply_add(scores, rows[2 * m + j], queries[o][j]);
      UNROLL for (int n = 0; n < 2; ++n) {
        const int line = simd * BLOCK + 8 * o + 2 * quad + n;
        partial[line][16 * m + row] = scores.upper[n];
        partial[line][16 * m + row + 8] = scores.lower[n];
      }
    }
  }
  if (MIXED && !in_window) {
    dsv4::load_rows<T, Pooled, true>(sources, code, simd, lane, rows);
  } else {
    dsv4::load_rows<T, Rows, true>(sources, code, simd, lane, rows);
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // Eight lanes share a head, with four rows each.
  for (int h = tid >> 3; h < BLOCK; h += 4 * SIMDS) {
    const int mine = 4 * (tid & 7);
    float score[4] = {};
    UNROLL for (int s = 0; s < SIMDS; ++s) {
      UNROLL for (int i = 0; i < 4; ++i) score[i] += partial[s * BLOCK + h][mine + i];
    }
    const float before = peaks[h];
    float peak = before, total = 0.0f;
    UNROLL for (int i = 0; i < 4; ++i) {
      score[i] = simd_shuffle(hidden, ushort(mine + i)) ? -INFINITY : score[i] * factors[h];
      peak = metal::max(peak, score[i]);
    }
    UNROLL for (int mask = 1; mask < 8; mask <<= 1) {
      peak = metal::max(peak, simd_shuffle_xor(peak, ushort(mask)));
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      score[i] = metal::fast::exp(score[i] - peak);
      total += score[i];
      ((threadgroup T*)&weights[0])[32 * h + mine + i] = static_cast<T>(score[i]);
    }
    UNROLL for (int mask = 1; mask < 8; mask <<= 1) total += simd_shuffle_xor(total, ushort(mask));
    if (mine == 0) {
      decays[h] = metal::fast::exp(before - peak);
      totals[h] = totals[h] * decays[h] + total;
      peaks[h] = peak;
    }
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  UNROLL for (int o = 0; o < OCTETS; ++o) {
    const dsv4::Right<T> shares = dsv4::load_right<T>(&weights[0], 32 * o, 4, lane);
    UNROLL for (int m = 0; m < 4; ++m) {
      UNROLL for (int n = 0; n < 2; ++n) {
        sums[o][m].upper[n] *= decays[8 * o + 2 * quad + n];
        sums[o][m].lower[n] *= decays[8 * o + 2 * quad + n];
      }
      dsv4::multiply_add(sums[o][m], rows[m], shares);
    }
  }
}

UNROLL for (int o = 0; o < OCTETS; ++o) {
  UNROLL for (int n = 0; n < 2; ++n) {
    const int h = 8 * o + 2 * quad + n, chunk = 8 * simd + row;
    const size_t head = token * HEADS + first_head + h;
    float v[8];
    UNROLL for (int m = 0; m < 4; ++m) {
      v[2 * m] = sums[o][m].upper[n];
      v[2 * m + 1] = sums[o][m].lower[n];
    }
    if (SPLIT) {
      const size_t at = (head * parts + part) * (CHUNKS + 1);
      dsv4::store_chunk<float>((device uint4*)out, at + chunk, v);
      const float weight[8] = {peaks[h], totals[h]};
      if (chunk == 0) dsv4::store_chunk<float>((device uint4*)out, at + CHUNKS, weight);
    } else {
      dsv4::scale_chunk(v, 1.0f / totals[h]);
      if (tail) dsv4::rotate(v, cos_sin + 64 * token, row, -1.0f);
      dsv4::store_chunk<T>((device uint4*)out, head * CHUNKS + chunk, v);
    }
  }
}
