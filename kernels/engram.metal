// Engram's gate; see ops/engram.py. A threadgroup serves one stream of one token.

// ---- kernel body ----
constexpr int CHUNKS = WIDTH / 8, THREADS = 32 * SIMDS, HELD = (CHUNKS + THREADS - 1) / THREADS;
threadgroup float shares[3][SIMDS];
const int lane = thread_index_in_simdgroup, simd = simdgroup_index_in_threadgroup;
const size_t token = threadgroup_position_in_grid.x;
const int stream = threadgroup_position_in_grid.y;
const size_t own = (token * COPIES + stream) * CHUNKS, memory = token * (COPIES + 1) * CHUNKS;

// The squares of the stream, the squares of its key, and their weighted product.
float x[HELD][8], sums[3] = {};
UNROLL for (int n = 0; n < HELD; ++n) {
  const int chunk = int(thread_index_in_threadgroup) + n * THREADS;
  if (chunk < CHUNKS) {
    float key[8], q[8], k[8];
    dsv4::load_chunk<T>(dsv4::words_of(values), own + chunk, x[n]);
    dsv4::load_chunk<T>(dsv4::words_of(kv), memory + stream * CHUNKS + chunk, key);
    dsv4::load_chunk<float>(dsv4::words_of(q_weight), stream * CHUNKS + chunk, q);
    dsv4::load_chunk<float>(dsv4::words_of(k_weight), stream * CHUNKS + chunk, k);
    sums[0] += dsv4::sum_of_squares(x[n]);
    sums[1] += dsv4::sum_of_squares(key);
    UNROLL for (int i = 0; i < 8; ++i) sums[2] = metal::fma(x[n][i] * q[i], k[i] * key[i], sums[2]);
  }
}
UNROLL for (int j = 0; j < 3; ++j) {
  const float sum = simd_sum(sums[j]);
  if (lane == 0) shares[j][simd] = sum;
}
threadgroup_barrier(mem_flags::mem_threadgroup);
UNROLL for (int j = 0; j < 3; ++j) {
  sums[j] = 0.0f;
  UNROLL for (int s = 0; s < SIMDS; ++s) sums[j] += shares[j][s];
}

float agreement = sums[2] * metal::precise::rsqrt(float(WIDTH));
UNROLL for (int j = 0; j < 2; ++j) {
  agreement *= metal::precise::rsqrt(sums[j] / float(WIDTH) + NORM_EPS);
}
const float size = metal::max(metal::abs(agreement), LEAST);
const float root = size * metal::precise::rsqrt(size);
const float gate = dsv4::logistic(agreement < 0.0f ? -root : root);
if (thread_index_in_threadgroup == 0) gates[token * COPIES + stream] = gate;

UNROLL for (int n = 0; n < HELD; ++n) {
  const int chunk = int(thread_index_in_threadgroup) + n * THREADS;
  if (chunk < CHUNKS) {
    float value[8];
    dsv4::load_chunk<T>(dsv4::words_of(kv), memory + COPIES * CHUNKS + chunk, value);
    UNROLL for (int i = 0; i < 8; ++i) value[i] = metal::fma(gate, value[i], x[n][i]);
    dsv4::store_chunk<T>((device uint4*)added, own + chunk, value);
  }
}
