// Merges the partial softmaxes of split attention, adds the sink, and applies the inverse RoPE;
// see ops/attend.py.

#include "include/rows.h"

namespace dsv4 {

// One chunk of a head's output, from its `count` parts. The lanes of a SIMD group call it together,
// for the same head, and lane p weighs part p. A chunk past the end repeats the last.
template <int WIDTH>
METAL_FUNC void merge_chunk(
    const device float* parts, int count, float sink, const device float* cos_sin, int chunk,
    int lane, thread float* out) {
  constexpr int CHUNKS = WIDTH / 8, AT_ONCE = 6;
  const float peak = lane < count ? parts[lane * (WIDTH + 8) + WIDTH] : -INFINITY;
  const float total = lane < count ? parts[lane * (WIDTH + 8) + WIDTH + 1] : 0.0f;
  chunk = metal::min(chunk, CHUNKS - 1);
  UNROLL for (int i = 0; i < 8; ++i) out[i] = 0.0f;
  float share = 0.0f;
  ROLLED for (int first = 0; first < count; first += AT_ONCE) {
    // Several parts are loaded before any is used, so that they cost one round trip to memory.
    float sums[8 * AT_ONCE] = {};
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      const int at = (first + n) * (CHUNKS + 1) + chunk;
      if (first + n < count) load_chunk<float>(words_of(parts), at, sums + 8 * n);
    }
    if (first == 0) {
      const float top = metal::max(simd_max(peak), sink), weight = metal::fast::exp(peak - top);
      share = weight / (simd_sum(weight * total) + metal::fast::exp(sink - top));
    }
    UNROLL for (int n = 0; n < AT_ONCE; ++n) {
      const float factor = simd_shuffle(share, ushort((first + n) & 31));
      UNROLL for (int i = 0; i < 8; ++i) out[i] = metal::fma(factor, sums[8 * n + i], out[i]);
    }
  }
  if (chunk >= CHUNKS - 8) rotate(out, cos_sin, chunk - (CHUNKS - 8), -1.0f);
}

}  // namespace dsv4
