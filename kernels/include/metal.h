// The Metal prelude. Kernels reach what differs between GPUs only through the names in this file;
// cuda.h defines the same names.

#include <metal_simdgroup>
#include <metal_simdgroup_matrix>
#include <metal_stdlib>

#define UNROLL _Pragma("clang loop unroll(full)")
#define UNROLL_TWICE _Pragma("clang loop unroll_count(2)")
#define ROLLED _Pragma("clang loop unroll(disable)")

namespace dsv4 {

typedef bfloat16_t Bfloat;

METAL_FUNC uint4 make_words(uint x, uint y, uint z, uint w) {
  return uint4(x, y, z, w);
}

// a / b to within two ulps, for b of ordinary size.
METAL_FUNC float quotient(float a, float b) {
  return a / b;
}

METAL_FUNC float2 unpack_halves(uint word) {
  const half2 pair = as_type<half2>(word);
  return float2(float(pair.x), float(pair.y));
}

METAL_FUNC uint pack_bfloats(float low, float high) {
  return uint(as_type<ushort>(static_cast<bfloat16_t>(low))) |
      (uint(as_type<ushort>(static_cast<bfloat16_t>(high))) << 16);
}

// The four E4M3 codes of a word, each divided by e4m3_unit().
METAL_FUNC void unpack_e4m3(uint word, thread float* out) {
  const float2 even = unpack_halves(((word & 0x00800080u) << 8) | ((word & 0x007f007fu) << 7));
  const float2 odd = unpack_halves((word & 0x80008000u) | ((word & 0x7f007f00u) >> 1));
  out[0] = even.x;
  out[1] = odd.x;
  out[2] = even.y;
  out[3] = odd.y;
}

METAL_FUNC float e4m3_unit() {
  return 256.0f;
}

}  // namespace dsv4

#include "include/chunks.h"

namespace dsv4 {

// Matrix tiles: Tile (16 x 8) += Left (16 x 32) times Right (32 x 8), by a whole SIMD group.
//
// Every lane has a row, 0..7, and a quad, 0..3. Of a Left it holds chunk `quad` of its row and of
// row + 8. Of a Tile it holds columns 2 quad and 2 quad + 1 of the same two rows. Of a Right it
// needs chunk `right_chunk` of RIGHT_COLUMNS columns, from `right_column` on.

METAL_FUNC int tile_row(uint lane) {
  return int(((lane >> 2) & 4u) | ((lane >> 1) & 3u));
}

METAL_FUNC int tile_quad(uint lane) {
  return int(((lane >> 2) & 2u) | (lane & 1u));
}

// The sum over the four lanes that share a row.
METAL_FUNC float quads_total(float value) {
  value += simd_shuffle_xor(value, 1);
  return value + simd_shuffle_xor(value, 8);
}

enum { RIGHT_COLUMNS = 2 };

METAL_FUNC int right_column(uint lane) {
  return 2 * tile_quad(lane);
}

METAL_FUNC int right_chunk(uint lane) {
  return tile_row(lane) >> 1;
}

// A lane keeps the even or the odd values of its two columns' chunks, interleaved.
METAL_FUNC Right<float> make_right(const thread Eight<float>* columns, uint lane) {
  Right<float> right;
  UNROLL for (int i = 0; i < 8; ++i) {
    const thread float* v = columns[i & 1].v + (i & 6);
    right.chunk.v[i] = (tile_row(lane) & 1) ? v[1] : v[0];
  }
  return right;
}

METAL_FUNC Right<Bfloat> make_right(const thread Eight<Bfloat>* columns, uint lane) {
  Right<Bfloat> right;
  UNROLL for (int i = 0; i < 4; ++i) {
    const uint a = columns[0].words[i], b = columns[1].words[i];
    right.chunk.words[i] =
        (tile_row(lane) & 1) ? (a >> 16) | (b & 0xffff0000u) : (a & 0xffffu) | (b << 16);
  }
  return right;
}

typedef metal::simdgroup_matrix<float, 8, 8> Fragment;

template <typename T>
METAL_FUNC void fragment_product(
    thread float* sums, const thread Eight<T>& a, const thread Eight<T>& b) {
  Fragment left, right, before, after;
  reinterpret_cast<thread float2&>(before.thread_elements()) = float2(sums[0], sums[1]);
  UNROLL for (int j = 0; j < 8; j += 2) {
    reinterpret_cast<thread float2&>(left.thread_elements()) =
        float2(value_of(a, j), value_of(a, j + 1));
    reinterpret_cast<thread float2&>(right.thread_elements()) =
        float2(value_of(b, j), value_of(b, j + 1));
    simdgroup_multiply_accumulate(after, left, right, before);
    before = after;
  }
  const float2 result = reinterpret_cast<thread float2&>(after.thread_elements());
  sums[0] = result.x;
  sums[1] = result.y;
}

template <typename T>
METAL_FUNC void multiply_add(
    thread Tile& tile, const thread Left<T>& left, const thread Right<T>& right) {
  fragment_product(tile.upper, left.upper, right.chunk);
  fragment_product(tile.lower, left.lower, right.chunk);
}

// Two rows times one token, with every lane on chunks of its own. Summed over the SIMD group,
// `lane_share` of the tile's `upper` and `lower` then gives the two products.
template <typename T>
METAL_FUNC void multiply_lanes(
    thread Tile& tile, const thread Left<T>& left, const thread Eight<T>& input) {
  UNROLL for (int i = 0; i < 8; ++i) {
    tile.upper[0] = metal::fma(value_of(left.upper, i), value_of(input, i), tile.upper[0]);
    tile.lower[0] = metal::fma(value_of(left.lower, i), value_of(input, i), tile.lower[0]);
  }
}

METAL_FUNC float lane_share(const thread float* sums, uint) {
  return sums[0];
}

}  // namespace dsv4
