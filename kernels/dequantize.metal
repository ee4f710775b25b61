// A matrix as plain numbers; see ops/matmul.py. A thread decodes one span.

#include "include/blocks.h"

// ---- kernel body ----
using F = FORMAT;
constexpr int SPANS = COLUMNS / 32;
threadgroup uint4 table[TABLE / 4];
dsv4::stage_codebook<F, 32 * SIMDS>(CODEBOOK, &table[0], thread_index_in_threadgroup);
const uint index = threadgroup_position_in_grid.x * 32 * SIMDS + thread_index_in_threadgroup;
if (index / SPANS >= uint(mw_shape[0])) return;

const typename F::Span span =
    F::fetch(dsv4::row_in<F, COLUMNS>(PLANES, index / SPANS), index % SPANS);
UNROLL for (int j = 0; j < 4; ++j) {
  const dsv4::Eight<float> chunk = F::template decode<float>(span, j, &table[0]);
  dsv4::store_chunk<T>((device uint4*)x, 4 * size_t(index) + j, chunk.v);
}
