// RMSNorm, RoPE and quantisation of cache rows; see ops/pack.py. A SIMD group makes one row.

#include "include/rows.h"

// ---- kernel body ----
using Rows = ROWS;
const size_t at = size_t(threadgroup_position_in_grid.x) * SIMDS + simdgroup_index_in_threadgroup;
if (at >= size_t(x_shape[0]) * x_shape[1]) return;
dsv4::pack_row<Rows>(x + at * Rows::WIDTH, norm, cos_sin + 64 * at, NORM_EPS,
                     (device uchar*)rows + at * Rows::BYTES, thread_index_in_simdgroup);
