// The ring of a compressor's latest values and gates; see ops/compress.py.

#include "include/rows.h"

namespace dsv4 {

// A SIMD group fills one slot of sequence b's next ring, from the chunk or from the old ring.
template <int CHANNELS, int SLOTS>
METAL_FUNC void fill_slot(
    const device float* values, const device float* gates, int tokens, const device float* ring,
    device float* next_ring, const device int* cursor, size_t b, int slot, int lane) {
  constexpr int WORDS = CHANNELS / 4, HELD = (WORDS + 31) / 32;
  const int token = token_for_slot(slot, SLOTS, cursor[2 * b], cursor[2 * b + 1]);
  const size_t at = (b * tokens + metal::max(token, 0)) * CHANNELS;
  const size_t place = (b * SLOTS + slot) * 2 * CHANNELS;
  const device uint4* value = words_of(token < 0 ? ring + place : values + at);
  const device uint4* gate = token < 0 ? value + WORDS : words_of(gates + at);
  // All loads come before the first store, or each would wait for the one before.
  uint4 held[2 * HELD];
  UNROLL for (int n = 0; n < HELD; ++n) {
    held[2 * n] = value[metal::min(lane + 32 * n, WORDS - 1)];
    held[2 * n + 1] = gate[metal::min(lane + 32 * n, WORDS - 1)];
  }
  device uint4* out = (device uint4*)(next_ring + place) + lane;
  UNROLL for (int n = 0; n < HELD; ++n) {
    if (lane + 32 * n >= WORDS) continue;
    out[32 * n] = held[2 * n];
    out[WORDS + 32 * n] = held[2 * n + 1];
  }
}

}  // namespace dsv4
