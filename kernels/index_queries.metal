// The indexer's queries; see ops/index_queries.py. Each half of a SIMD group takes one head.

#include "include/rows.h"

// ---- kernel body ----
const int chunk = thread_index_in_threadgroup & 15;
const int head = threadgroup_position_in_grid.y * 2 * SIMDS + (thread_index_in_threadgroup >> 4);
const size_t token = threadgroup_position_in_grid.x;
const size_t at = token * HEADS + metal::min(head, HEADS - 1);

float v[8];
dsv4::index_query<ROWS>(q + 128 * at, cos_sin + 64 * token, chunk, v);
if (head < HEADS) dsv4::store_chunk<T>((device uint4*)out, 16 * at + chunk, v);
