// A stable counting sort of pairs by expert; see ops/by_expert.py.
// A threadgroup finds the pairs of one expert, and each of its SIMD groups searches a run of them.

// ---- kernel body ----
threadgroup uint counts[2][SIMDS];
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int expert = threadgroup_position_in_grid.x, pairs = ids_shape[0];
const int run = (pairs + SIMDS - 1) / SIMDS;
const int first = simd * run, last = metal::min(first + run, pairs);

uint earlier = 0, own = 0;
for (int pair = first + lane; pair < last; pair += 32) {
  earlier += ids[pair] < expert ? 1u : 0u;
  own += ids[pair] == expert ? 1u : 0u;
}
earlier = simd_sum(earlier);
own = simd_sum(own);
if (lane == 0) {
  counts[0][simd] = earlier;
  counts[1][simd] = own;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

int start = 0, count = 0, before = 0;
UNROLL for (int s = 0; s < SIMDS; ++s) {
  start += counts[0][s];
  count += counts[1][s];
  before += s < simd ? counts[1][s] : 0u;
}
for (int done = first, place = start + before; done < last; done += 32) {
  const uint found = done + lane < last && ids[done + lane] == expert ? 1u : 0u;
  const uint ahead = simd_prefix_exclusive_sum(found);
  if (found) order[place + ahead] = done + lane;
  place += simd_sum(found);
}

const int stop = start + count;
for (int n = thread_index_in_threadgroup; n <= stop / SIZE - start / SIZE; n += 32 * SIMDS) {
  device int* tile = tiles + 3 * (start / SIZE + expert + n);
  tile[0] = expert;
  tile[1] = metal::min(start + n * SIZE, stop);
  tile[2] = metal::min(start + (n + 1) * SIZE, stop);
}
