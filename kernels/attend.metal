// Attention over the sliding window and the compressed rows; see ops/attend.py.
//
// A threadgroup takes BLOCK heads of one token and passes over its KV rows 32 at a time: first the
// window, then the compressed rows, in one online softmax. Each SIMD group owns 64 of a row's
// channels, which it decodes from the packed cache straight into tiles. Only partial scores and the
// softmax weights go through threadgroup memory: 32 decoded rows alone would fill Apple's 32 KB.
// With PREFETCH, a pass's rows are loaded during the pass before, and its indices before that.
//
// With SLIDES there is one token, and this does window.metal's work too: the threadgroups at z = 1
// fill the rings, and each that reads the window packs the token's row for itself.

#include "include/attention_tiles.h"
#include "include/window.h"

// ---- kernel body ----
using Rows = ROWS;
using Pooled = POOLED;
using Keys = dsv4::RowTiles<T, Rows, Pooled, MIXED, false>;
using Values = dsv4::RowTiles<T, Rows, Pooled, MIXED, true>;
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
threadgroup int lanes[32];

const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int row = dsv4::tile_row(lane), quad = dsv4::tile_quad(lane);
const bool tail = simd == SIMDS - 1;
const int in_query = threadgroup_position_in_grid.x / (HEADS / BLOCK);
const int first_head = threadgroup_position_in_grid.x % (HEADS / BLOCK) * BLOCK;
const int part = threadgroup_position_in_grid.y, parts = threadgroups_per_grid.y;
#ifdef SLIDES
const size_t b = 0, token = 0;
const int tokens = 1, in_chunk = 0;
if (threadgroup_position_in_grid.z == 1) {
  const int first = (part * (HEADS / BLOCK) + first_head / BLOCK) * SIMDS + simd;
  for (int slot = first; slot < SLIDES; slot += parts * (HEADS / BLOCK) * SIMDS) {
    FILL_RINGS(slot)
  }
  return;
}
// The row borrows the place of this threadgroup's first result, which is written last.
device uchar* chunk_rows = (device uchar*)(out + (first_head * parts + part) * (WIDTH + 8));
if (tail && part < WINDOW_PASSES) dsv4::pack_row<Rows>(kv, norm, cos_sin, KV_EPS, chunk_rows, lane);
#else
const size_t b = threadgroup_position_in_grid.z, token = b * q_shape[1] + in_query;
const int in_chunk = new_kv_shape[1] - q_shape[1] + in_query;
const device uchar* chunk_rows = (const device uchar*)new_kv + b * new_kv_shape[1] * Rows::BYTES;
#endif
const int offset = cursor[2 * b], position = offset + in_chunk;
const int complete =
    RATIO ? metal::min((position + 1) / (RATIO ? RATIO : 1), compressed_shape[1]) : 0;
// The top-k indices are listed before the -1s that pad them.
const int extra = PICKED ? metal::min(PICKED, complete) : complete;
const device uint4* heads = dsv4::words_of(q + (token * HEADS + first_head) * WIDTH);

// Each lane locates one row of a pass; -1 if it is masked.
#define LOCATE(code, pass)                                                         \
  {                                                                                \
    const bool recent = (pass) < WINDOW_PASSES;                                    \
    const int entry = 32 * (recent ? (pass) : (pass) - WINDOW_PASSES) + int(lane); \
    const int then = position - entry;                                             \
    code = -1;                                                                     \
    if (recent && entry < WINDOW && then >= (RINGLESS ? offset : 0)) {             \
      code = then < offset ? then % SLOTS : SLOTS + then - offset;                 \
    }                                                                              \
    if (!recent && entry < extra) {                                                \
      code = PICKED ? PICK(token * PICKED + entry) : entry;                        \
    }                                                                              \
  }
// A masked lane fetches any row that is finite, and gives it weight 0.
#define FETCH(Tiles, pass, code, packed)                                                    \
  {                                                                                         \
    const bool recent = (pass) < WINDOW_PASSES;                                             \
    dsv4::Sources sources;                                                                  \
    sources.far = chunk_rows;                                                               \
    sources.limit = recent ? SLOTS : compressed_shape[1];                                   \
    sources.near = (recent ? (const device uchar*)ring : (const device uchar*)compressed) + \
        b * sources.limit * (recent ? int(Rows::BYTES) : int(Pooled::BYTES));               \
    const int named = code >= 0 ? code : recent ? SLOTS + in_chunk : 0;                     \
    Tiles::fetch(sources, named, recent, simd, lane, packed);                               \
  }
const int passes = WINDOW_PASSES + (extra + 31) / 32;
int code = -1, next_code = -1;
if (PREFETCH) {
  LOCATE(code, part)
  LOCATE(next_code, part + parts)
}
if (TRANSPOSES && simd == 0) lanes[4 * row + quad] = int(lane);

// A query's RMSNorm becomes a factor on its scores, so only its RoPE channels need rewriting.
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
    // The softmax starts from the sink, unless attend_merge adds it later. The running maximum
    // stays finite, since -inf minus -inf would be NaN.
    peaks[h] = SPLIT ? -1e30f : metal::max(sinks[first_head + h], -1e30f);
    totals[h] = SPLIT ? 0.0f : 1.0f;
  }
}
#ifdef SLIDES
threadgroup_barrier(mem_flags::mem_device);
#endif
dsv4::Packed<T> packed = {};
if (PREFETCH) FETCH(Keys, part, code, packed)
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
for (int pass = part; pass < passes; pass += parts) {
  const bool in_window = pass < WINDOW_PASSES;
  if (!PREFETCH) {
    LOCATE(code, pass)
    FETCH(Keys, pass, code, packed)
  }
  const int masked = code < 0 ? 1 : 0;
  dsv4::Left<T> keys[4], values[4];
  Keys::unpack(packed, in_window, simd, keys);
  int later_code = -1;
  // Past the last pass every lane is masked. A branch here would make the loads be waited for.
  if (PREFETCH) {
    FETCH(Keys, pass + parts, next_code, packed)
    LOCATE(later_code, pass + 2 * parts)
  }
  UNROLL for (int o = 0; o < OCTETS; ++o) {
    UNROLL for (int m = 0; m < 2; ++m) {
      dsv4::Tile scores = {};
      UNROLL for (int j = 0; j < 2; ++j) dsv4::multiply_add(scores, keys[2 * m + j], queries[o][j]);
      UNROLL for (int n = 0; n < 2; ++n) {
        const int line = simd * BLOCK + 8 * o + 2 * quad + n;
        partial[line][16 * m + row] = scores.upper[n];
        partial[line][16 * m + row + 8] = scores.lower[n];
      }
    }
  }
  if (TRANSPOSES) {
    dsv4::transpose_keys<T>(dsv4::plan_exchange(&lanes[0], lane), keys, values);
  } else {
    dsv4::Packed<T> again = {};
    FETCH(Values, pass, code, again)
    Values::unpack(again, in_window, simd, values);
  }
  if (PREFETCH) {
    code = next_code;
    next_code = later_code;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);

  // One step of the online softmax. Eight lanes share a head, with four rows each.
  for (int h = tid >> 3; h < BLOCK; h += 4 * SIMDS) {
    const int mine = 4 * (tid & 7);
    float score[4] = {};
    UNROLL for (int s = 0; s < SIMDS; ++s) {
      UNROLL for (int i = 0; i < 4; ++i) score[i] += partial[s * BLOCK + h][mine + i];
    }
    const float before = peaks[h];
    float peak = before, total = 0.0f;
    UNROLL for (int i = 0; i < 4; ++i) {
      score[i] = simd_shuffle(masked, ushort(mine + i)) ? -INFINITY : score[i] * factors[h];
      peak = metal::max(peak, score[i]);
    }
    UNROLL for (int mask = 1; mask < 8; mask <<= 1) {
      peak = metal::max(peak, simd_shuffle_xor(peak, ushort(mask)));
    }
    UNROLL for (int i = 0; i < 4; ++i) {
      score[i] = metal::fast::exp(score[i] - peak);
      total += score[i];
      const int place = TRANSPOSES ? dsv4::transposed_place(mine + i) : mine + i;
      ((threadgroup T*)&weights[0])[32 * h + place] = static_cast<T>(score[i]);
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
      dsv4::multiply_add(sums[o][m], values[m], shares);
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
