// Exact top-k; see ops/top_k.py.
//
// A threadgroup holds one segment of a row in registers, as integers that order as the scores do.
// It finds the k-th largest two bits at a time, by counting, and then writes the winners in order.

// ---- kernel body ----
constexpr int THREADS = SIMDS * 32, SEGMENT = THREADS * PER_THREAD;
threadgroup uint tallies[2][2 * SIMDS];
threadgroup int winners[K];
const int tid = thread_index_in_threadgroup;
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int count = scores_shape[2], segment = threadgroup_position_in_grid.y;
const size_t queries = threadgroups_per_grid.x, query = threadgroup_position_in_grid.x;
const size_t base = query * count;

// Each thread takes a run of neighbours, so that thread order is index order.
const int stop = metal::min(count, (segment + 1) * SEGMENT);
const int held = (stop - segment * SEGMENT + 4 * THREADS - 1) / (4 * THREADS) * 4;
const int first = segment * SEGMENT + tid * held;
uint ranks[PER_THREAD] = {};
UNROLL for (int i = 0; i < PER_THREAD; i += 4) {
  if (i < held && first + i < stop) {
    dsv4::spread(dsv4::words_of(scores)[(base + first + i) / 4], ranks + i);
    UNROLL for (int j = i; j < i + 4; ++j) ranks[j] = dsv4::rank_of(as_type<float>(ranks[j]));
  }
}

// The largest threshold that at least K ranks reach; 0 if there are fewer than K. A count fits 16
// bits, so two share a word.
uint cut = 0;
for (int shift = 30; shift >= 0; shift -= 2) {
  const uint one = cut + (1u << shift), two = cut + (2u << shift), three = cut + (3u << shift);
  uint low = 0, high = 0;
  UNROLL for (int i = 0; i < PER_THREAD; i += 4) {
    if (i >= held) continue;
    UNROLL for (int j = i; j < i + 4; ++j) {
      low += (ranks[j] >= one ? 1u : 0u) + (ranks[j] >= two ? 0x10000u : 0u);
      high += ranks[j] >= three ? 1u : 0u;
    }
  }
  low = simd_sum(low);
  high = simd_sum(high);
  // Steps alternate between two tallies, which saves a second barrier.
  const int side = (shift >> 1) & 1;
  if (lane == 0) {
    tallies[side][2 * simd] = low;
    tallies[side][2 * simd + 1] = high;
  }
  threadgroup_barrier(mem_flags::mem_threadgroup);
  low = simd_sum(lane < SIMDS ? tallies[side][2 * lane] : 0u);
  high = simd_sum(lane < SIMDS ? tallies[side][2 * lane + 1] : 0u);
  const uint at_one = low & 0xffffu, at_two = low >> 16;
  cut = high >= uint(K) ? three : at_two >= uint(K) ? two : at_one >= uint(K) ? one : cut;
  if (at_one == uint(K) || at_two == uint(K) || high == uint(K)) break;
}

// All ranks above the cut win, and the earliest of those on it fill the remaining places.
uint mine = 0;
UNROLL for (int j = 0; j < PER_THREAD; ++j) {
  mine += ranks[j] > cut ? 1u : (ranks[j] == cut && cut != 0u ? 0x10000u : 0u);
}
uint before = simd_prefix_exclusive_sum(mine), all = 0;
threadgroup_barrier(mem_flags::mem_threadgroup);
if (lane == 31) tallies[0][simd] = before + mine;
threadgroup_barrier(mem_flags::mem_threadgroup);
UNROLL for (int s = 0; s < SIMDS; ++s) {
  all += tallies[0][s];
  if (s < simd) before += tallies[0][s];
}
const int places = K - int(all & 0xffffu);
int tied = int(before >> 16), place = int(before & 0xffffu) + metal::min(tied, places);
UNROLL for (int j = 0; j < PER_THREAD; ++j) {
  const bool on_cut = ranks[j] == cut && cut != 0u;
  if (ranks[j] > cut || (on_cut && tied < places)) winners[place++] = first + j;
  tied += on_cut ? 1 : 0;
}
threadgroup_barrier(mem_flags::mem_threadgroup);

// Between rounds, one array holds all the surviving scores and then their indices.
const bool first_round = size_t(scores_shape[0]) * scores_shape[1] == queries;
const bool last_round = threadgroups_per_grid.y == 1;
const int kept = last_round ? K : PADDED, found = K - places + metal::min(int(all >> 16), places);
const device int* bits = (const device int*)scores + base;
device int* best = out + (query * threadgroups_per_grid.y + segment) * kept;
device int* indices = best + (last_round ? 0 : queries * threadgroups_per_grid.y * kept);
for (int i = tid; i < kept; i += THREADS) {
  const int at = i < found ? winners[i] : -1;
  indices[i] = first_round || at < 0 ? at : bits[queries * count + at];
  if (!last_round) best[i] = at < 0 ? as_type<int>(-INFINITY) : bits[at];
}
