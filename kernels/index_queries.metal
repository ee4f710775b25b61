// The indexer's queries; see ops/index_queries.py. Each half of a SIMD group takes one head.

#include "include/rows.h"

// ---- kernel body ----
using Keys = ROWS;
static_assert(Keys::WIDTH == 128, "a head is 16 chunks");
const int chunk = thread_index_in_threadgroup & 15;
const int head = threadgroup_position_in_grid.y * 2 * SIMDS + (thread_index_in_threadgroup >> 4);
const size_t token = threadgroup_position_in_grid.x;
const size_t at = (token * HEADS + metal::min(head, HEADS - 1)) * 16 + chunk;

float v[8];
dsv4::load_chunk<T>(dsv4::words_of(q), at, v);
if (chunk >= 8) dsv4::rotate(v, cos_sin + 64 * token, chunk - 8, 1.0f);
Keys::basis(v, chunk);
Keys::round_trip(v);
if (head < HEADS) dsv4::store_chunk<T>((device uint4*)out, at, v);
