// The first half of a Hyper-Connection, the residual update; see ops/hyper_mix.py.
//
// A threadgroup takes 128 columns of TOKENS tokens. It writes the update into the four streams and
// leaves, for each token, partial sums of the OUTPUTS projections and of the sum of squares.

// ---- kernel body ----
constexpr int CHUNKS = WIDTH / 8, PER_SIMD = (OUTPUTS + SIMDS - 1) / SIMDS;
threadgroup uint4 staged[TOKENS * 64 * sizeof(T) / 2];
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const int slice = threadgroup_position_in_grid.y;
const size_t first = size_t(threadgroup_position_in_grid.x) * TOKENS;
const int tokens = metal::min(TOKENS, values_shape[0] * values_shape[1] - int(first));

// A slice is 64 chunks, 16 from each stream. A lane holds two of them for each of its outputs.
float rows[PER_SIMD][16];
UNROLL for (int n = 0; n < PER_SIMD; ++n) {
  UNROLL for (int j = 0; j < 2; ++j) {
    const int stream = 4 * metal::min(simd + n * SIMDS, OUTPUTS - 1) + 2 * j + (lane >> 4);
    const int chunk = stream * CHUNKS + 16 * slice + (lane & 15);
    dsv4::load_chunk<FN>(dsv4::words_of(fn), chunk, rows[n] + 8 * j);
  }
}

for (int item = thread_index_in_threadgroup; item < 64 * tokens; item += 32 * SIMDS) {
  const size_t token = first + (item >> 6);
  const int stream = (item >> 4) & 3, chunk = 16 * slice + (item & 15);
  float v[8];
  dsv4::load_chunk<T>(dsv4::words_of(update), token * CHUNKS + chunk, v);
  dsv4::scale_chunk(v, earlier[BLEND * token + stream]);
  UNROLL for (int from = 0; from < 4; ++from) {
    float old[8];
    dsv4::load_chunk<T>(dsv4::words_of(values), (4 * token + from) * CHUNKS + chunk, old);
    const float share = earlier[BLEND * token + 4 * (from + 1) + stream];
    UNROLL for (int i = 0; i < 8; ++i) v[i] = metal::fma(share, old[i], v[i]);
  }
  dsv4::store_chunk<T>((device uint4*)written, (4 * token + stream) * CHUNKS + chunk, v);
  dsv4::store_chunk<T>(&staged[0], item, v);
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (int t = 0; t < tokens; ++t) {
  device float* shares = partials + ((first + t) * threadgroups_per_grid.y + slice) * (OUTPUTS + 1);
  float v[16];
  UNROLL for (int j = 0; j < 2; ++j) {
    dsv4::load_chunk<T>(&staged[0], 64 * t + 32 * j + lane, v + 8 * j);
  }
  UNROLL for (int n = 0; n < PER_SIMD; ++n) {
    float sum = 0.0f;
    UNROLL for (int i = 0; i < 16; ++i) sum = metal::fma(rows[n][i], v[i], sum);
    sum = simd_sum(sum);
    if (lane == 0 && simd + n * SIMDS < OUTPUTS) shares[simd + n * SIMDS] = sum;
  }
  if (simd == SIMDS - 1) {
    const float squares = simd_sum(dsv4::sum_of_squares(v) + dsv4::sum_of_squares(v + 8));
    if (lane == 0) shares[OUTPUTS] = squares;
  }
}
