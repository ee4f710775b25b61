// The router; see ops/route.py. A threadgroup takes one token, whose guide starts at GUIDE.

#include "include/routing.h"

// ---- kernel body ----
threadgroup float scores[EXPERTS];
threadgroup uint merits[EXPERTS];
const int tid = thread_index_in_threadgroup;
const size_t token = threadgroup_position_in_grid.x;

const dsv4::Choice mine = dsv4::choose_experts<EXPERTS, USED, 32 * SIMDS, HASHED>(
    logits + token * EXPERTS, GUIDE, SCALE, &scores[0], &merits[0], tid);
if (tid < USED) {
  chosen[token * USED + tid] = mine.expert;
  weights[token * USED + tid] = mine.weight;
}
