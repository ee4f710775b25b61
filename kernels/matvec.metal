// A few tokens times several matrices; see ops/matvec.py.
//
// MATRICES(X) lists X(number, decoder's number, planes, rows, output), and the grid covers their
// rows one matrix after another. DECODERS(X) lists X(number, codebook, decoder).

#include "include/dots.h"

// ---- kernel body ----
constexpr int SUMS = (NORMED ? 3 : 2) * TOKENS;
threadgroup uint4 table[TABLE / 4];
threadgroup float shares[8 * SUMS * SIMDS];
const uint lane = thread_index_in_simdgroup;
const int tid = thread_index_in_threadgroup, simd = simdgroup_index_in_threadgroup;
const int group = threadgroup_position_in_grid.y;

int first = 16 * threadgroup_position_in_grid.x, which = -1, decoder = 0, count = 0;
dsv4::Planes planes = {};
#define FIND(number, its_decoder, its_planes, its_rows, output) \
  if (which < 0) {                                              \
    count = its_rows;                                           \
    planes = its_planes;                                        \
    decoder = its_decoder;                                      \
    if (first < count) which = number;                          \
    else first -= (count + 15) / 16 * 16;                       \
  }
MATRICES(FIND)

const size_t upper = size_t(group) * count + metal::min(first + dsv4::tile_row(lane), count - 1);
const size_t lower = size_t(group) * count + metal::min(first + dsv4::tile_row(lane) + 8, count - 1);
float sums[3 * TOKENS] = {};
#define MULTIPLY(number, codebook, ...)                                                         \
  if (decoder == number) {                                                                      \
    using F = __VA_ARGS__;                                                                      \
    dsv4::stage_codebook<F, 32 * SIMDS>(codebook, &table[0], tid);                              \
    const dsv4::Planes rows[2] = {dsv4::row_in<F, COLUMNS>(planes, upper),                      \
                                  dsv4::row_in<F, COLUMNS>(planes, lower)};                     \
    dsv4::add_dots<F, T, COLUMNS, SIMDS, 2, TOKENS, NORMED>(                                    \
        rows, dsv4::words_of(x + group * COLUMNS), STACK * COLUMNS / 8, dsv4::words_of(NORM),   \
        &table[0], 4 * simd + dsv4::tile_quad(lane), sums, sums + 2 * TOKENS);                  \
  }
DECODERS(MULTIPLY)
dsv4::share_sums<SIMDS, SUMS>(sums, &shares[0], simd, lane);

for (int i = tid; i < 16 * TOKENS; i += 32 * SIMDS) {
  const int token = i >> 4, row = first + (i & 15);
  if (row >= count) continue;
  float value = dsv4::shared_total<SIMDS>(&shares[0], i);
  if (NORMED) {
    const float squares = dsv4::shared_total<SIMDS>(&shares[0], 16 * TOKENS + 8 * token);
    value *= metal::precise::rsqrt(squares / float(COLUMNS) + NORM_EPS);
  }
#define WRITE(number, its_decoder, its_planes, its_rows, output) \
  if (which == number) dsv4::put(output, size_t(token * STACK + group) * count + row, value);
  MATRICES(WRITE)
}
