// The sliding window's KV rows and the rings that move on with it; see ops/window.py.

#include "include/open_groups.h"

namespace dsv4 {

// A SIMD group fills one slot of sequence b's next ring, from the chunk or from the old ring.
template <typename Rows, int SLOTS, typename T>
METAL_FUNC void fill_window_slot(
    const device T* kv, const device float* norm, const device float* cos_sin, float eps,
    int tokens, const device uchar* ring, device uchar* next_ring, const device int* cursor,
    size_t b, int slot, int lane) {
  const int token = token_for_slot(slot, SLOTS, cursor[2 * b], cursor[2 * b + 1]);
  const size_t place = (b * SLOTS + slot) * Rows::BYTES;
  if (token < 0) {
    const device uint2* kept = (const device uint2*)(ring + place);
    device uint2* row = (device uint2*)(next_ring + place);
    for (int i = lane; i < Rows::BYTES / 8; i += 32) row[i] = kept[i];
    return;
  }
  const size_t at = b * tokens + token;
  pack_row<Rows>(kv + at * Rows::WIDTH, norm, cos_sin + 64 * at, eps, next_ring + place, lane);
}

}  // namespace dsv4

// Fills slot `rest` of a compressor's ring if it has so many, and takes its slots off `rest`.
#define FILL_WAITING(channels, slots, values, gates, old, next)                                \
  if (rest >= 0 && rest < slots) {                                                             \
    dsv4::fill_slot<channels, slots>(values, gates, tokens, old, next, cursor, b, rest, lane); \
  }                                                                                            \
  rest -= slots;

// A SIMD group fills one of the window's SLOTS or, past those, a slot of the compressors' rings.
// WAITING(X) lists those as X(channels, slots, values, gates, ring, next ring).
#define FILL_RINGS(slot)                                                                      \
  if (slot < SLOTS) {                                                                         \
    dsv4::fill_window_slot<Rows, SLOTS>(kv, norm, cos_sin, KV_EPS, tokens,                    \
                                        (const device uchar*)ring, (device uchar*)next_ring,  \
                                        cursor, b, slot, lane);                               \
  }                                                                                           \
  int rest = slot - SLOTS;                                                                    \
  WAITING(FILL_WAITING)
