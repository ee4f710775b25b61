// The last step of split attention; see ops/attend.py. A threadgroup takes one head of one token,
// and each of its threads one chunk.

#include "include/merge.h"

// ---- kernel body ----
const size_t head = threadgroup_position_in_grid.x;
const int chunk = thread_index_in_threadgroup, count = parts_shape[3];

float v[8];
dsv4::merge_chunk<WIDTH>(parts + head * count * (WIDTH + 8), count, sinks[head % HEADS],
                         cos_sin + 64 * (head / HEADS), chunk, thread_index_in_simdgroup, v);
if (chunk < WIDTH / 8) dsv4::store_chunk<T>((device uint4*)out, head * (WIDTH / 8) + chunk, v);
