// The indexer's scores; see ops/index_scores.py.
//
// A SIMD group decodes TILES tiles of 16 keys once, and scores them for TOKENS tokens, eight heads
// at a time. The per-head products never leave its registers.
//
// With RAW_QUERIES there is one token, and each threadgroup does index_queries.metal's work for it.

#include "include/rows.h"
#include "include/tiles.h"

// ---- kernel body ----
using Keys = ROWS;
constexpr int DEPTH = Keys::WIDTH / 32, CHUNKS = Keys::WIDTH / 8, KEYS = 16 * TILES;
const uint lane = thread_index_in_simdgroup;
const int row = dsv4::tile_row(lane), quad = dsv4::tile_quad(lane);
const int first = (threadgroup_position_in_grid.x * SIMDS + simdgroup_index_in_threadgroup) * KEYS;
const size_t b = threadgroup_position_in_grid.z, count = threadgroups_per_grid.x * SIMDS * KEYS;
const int tokens = q_shape[1], capacity = keys_shape[1], offset = cursor[2 * b];
const int start = threadgroup_position_in_grid.y * TOKENS;
const int stop = metal::min(start + TOKENS, tokens);

// The cache indices of this lane's keys; negative for none. An index is never below the key's place
// among the scores, so a SIMD group whose first place is masked can skip all of its keys.
int numbers[4] = {};
UNROLL for (int i = 0; i < 2 * TILES; ++i) {
  const int place = first + 8 * i + row, n = place / BLOCK;
  numbers[i] = LISTED(n) * BLOCK + place % BLOCK;
  if (numbers[i] >= capacity) numbers[i] = -1;
}

dsv4::Left<T> held[TILES][DEPTH];
if (first < (offset + stop) / RATIO) {
  const device uchar* all = (const device uchar*)keys + b * capacity * Keys::BYTES;
  UNROLL for (int m = 0; m < TILES; ++m) {
    const device uchar* upper = all + size_t(metal::max(numbers[2 * m], 0)) * Keys::BYTES;
    const device uchar* lower = all + size_t(metal::max(numbers[2 * m + 1], 0)) * Keys::BYTES;
    UNROLL for (int j = 0; j < DEPTH; ++j) {
      float v[16];
      Keys::template load<false>(upper, 4 * j + quad, v);
      Keys::template load<false>(lower, 4 * j + quad, v + 8);
      held[m][j] = dsv4::make_left<T>(v, v + 8);
    }
  }
}

#ifdef RAW_QUERIES
threadgroup uint4 queries[HEADS * CHUNKS * sizeof(T) / 2];
UNROLL_TWICE for (int done = 0; done < HEADS; done += 2 * SIMDS) {
  const int head = done + (thread_index_in_threadgroup >> 4), chunk = lane & 15;
  float v[8];
  dsv4::index_query<Keys>(q + Keys::WIDTH * metal::min(head, HEADS - 1), cos_sin, chunk, v);
  if (head < HEADS) dsv4::store_chunk<T>(&queries[0], head * CHUNKS + chunk, v);
}
threadgroup_barrier(mem_flags::mem_threadgroup);
#endif

for (int t = start; t < stop; ++t) {
  const size_t token = b * tokens + t;
  const int visible = (offset + t + 1) / RATIO;
  float sums[4] = {};
  if (first < visible) {
#ifdef RAW_QUERIES
    const threadgroup uint4* heads = &queries[0];
#else
    const device uint4* heads = dsv4::words_of(q + token * HEADS * Keys::WIDTH);
#endif
    const device float2* gains = (const device float2*)(weights + token * HEADS);
    UNROLL_TWICE for (int h = 0; h < HEADS; h += 8) {
      dsv4::Tile products[TILES] = {};
      UNROLL for (int j = 0; j < DEPTH; ++j) {
        const dsv4::Right<T> right = dsv4::load_right<T>(heads, h * CHUNKS + 4 * j, CHUNKS, lane);
        UNROLL for (int m = 0; m < TILES; ++m) dsv4::multiply_add(products[m], held[m][j], right);
      }
      const float2 gain = gains[h / 2 + quad];
      UNROLL for (int m = 0; m < TILES; ++m) {
        UNROLL for (int n = 0; n < 2; ++n) {
          sums[2 * m] += (n ? gain.y : gain.x) * metal::max(products[m].upper[n], 0.0f);
          sums[2 * m + 1] += (n ? gain.y : gain.x) * metal::max(products[m].lower[n], 0.0f);
        }
      }
    }
    UNROLL for (int i = 0; i < 2 * TILES; ++i) sums[i] = dsv4::quads_total(sums[i]);
  }
  const int key = quad < 2 ? (quad == 0 ? numbers[0] : numbers[1])
                           : (quad == 2 ? numbers[2] : numbers[3]);
  const float sum = quad < 2 ? (quad == 0 ? sums[0] : sums[1]) : (quad == 2 ? sums[2] : sums[3]);
  const bool seen = key >= 0 && key < visible;
  if (TILES == 2 || quad < 2) {
    scores[token * count + first + 8 * quad + row] = seen ? sum * SCALE : -INFINITY;
  }
}
