// Attention of a few neighbouring tokens over a run of pages, for one KV head.
//
// The threadgroup copies STAGE cells at a time into its own memory, unpacking them if they are
// quantized, so a page is read once for all the queries of the task. Each simdgroup then keeps up to
// ROWS of those queries in registers, under a running softmax, with a head's elements spread over
// its 32 lanes. merge.metal joins the results of a token's tasks.
constexpr int KEY_PER_LANE = (KEY + 31) / 32;
constexpr int VALUE_PER_LANE = (VALUE + 31) / 32;
const int lane = thread_index_in_simdgroup;
const int simd = simdgroup_index_in_threadgroup;
const int head = threadgroup_position_in_grid.y;
const int task = 5 * threadgroup_position_in_grid.z;
const int first_read = tasks[task], end_read = tasks[task + 1];
const int first_token = tasks[task + 2], first_partial = tasks[task + 4];
const int count = tasks[task + 3] * GROUP;  // of queries

threadgroup float staged_keys[STAGE * KEY];
threadgroup float staged_values[STAGE * VALUE];

float query[ROWS][KEY_PER_LANE], sums[ROWS][VALUE_PER_LANE], top[ROWS], total[ROWS];
int horizon[ROWS];
for (int r = 0; r < ROWS; r++) {
  const int q = r * SIMDS + simd, token = first_token + q / GROUP;
  const size_t at = (size_t(token * HEADS + head) * GROUP + q % GROUP) * KEY;
  horizon[r] = q < count ? horizons[token] : 0;  // a spare row sees nothing
  top[r] = -1e30f;
  total[r] = 0.0f;
  for (int i = 0; i < KEY_PER_LANE; i++) {
    const int d = i * 32 + lane;
    query[r][i] = q < count && d < KEY ? scale * float(queries[at + d]) : 0.0f;
  }
  for (int i = 0; i < VALUE_PER_LANE; i++) sums[r][i] = 0.0f;
}

for (int read = first_read; read < end_read; read++) {
  const int page = reads[5 * read], filled = reads[5 * read + 1], origin = reads[5 * read + 2];
  for (int first_cell = 0; first_cell < filled; first_cell += STAGE) {
    const int cells = filled - first_cell < STAGE ? filled - first_cell : STAGE;
    const size_t at = (size_t(page) * HEADS + head) * PAGE + first_cell;

    threadgroup_barrier(mem_flags::mem_threadgroup);  // every simdgroup is done with the last cells
    for (int i = simd * 32 + lane; i < cells * KEY; i += SIMDS * 32) {
      staged_keys[i] = ELEMENT(keys, key_scales, key_biases, at * KEY + i);
    }
    for (int i = simd * 32 + lane; i < cells * VALUE; i += SIMDS * 32) {
      staged_values[i] = ELEMENT(values, value_scales, value_biases, at * VALUE + i);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);  // these cells are in place

    for (int cell = 0; cell < cells && simd < count; cell++) {
      float key[KEY_PER_LANE], value[VALUE_PER_LANE];
      for (int i = 0; i < KEY_PER_LANE; i++) {
        key[i] = i * 32 + lane < KEY ? staged_keys[cell * KEY + i * 32 + lane] : 0.0f;
      }
      for (int i = 0; i < VALUE_PER_LANE; i++) {
        value[i] = i * 32 + lane < VALUE ? staged_values[cell * VALUE + i * 32 + lane] : 0.0f;
      }
      for (int r = 0; r < ROWS; r++) {
        // The same in every lane, as simd_sum needs.
        const int distance = horizon[r] - (origin + first_cell + cell);
        if (distance <= 0 || distance > window) continue;
        float score = 0.0f;
        for (int i = 0; i < KEY_PER_LANE; i++) score += query[r][i] * key[i];
        score = simd_sum(score);
        const float raised = max(top[r], score);
        const float shrink = exp(top[r] - raised), weight = exp(score - raised);
        top[r] = raised;
        total[r] = total[r] * shrink + weight;
        for (int i = 0; i < VALUE_PER_LANE; i++) sums[r][i] = sums[r][i] * shrink + weight * value[i];
      }
    }
  }
}

// A partial result is the weighted values, then the top score, then the sum of the weights.
for (int r = 0; r < ROWS; r++) {
  const int q = r * SIMDS + simd, partial = first_partial + q / GROUP;
  if (q >= count) continue;
  const size_t at = (size_t(partial * HEADS + head) * GROUP + q % GROUP) * (VALUE + 2);
  for (int i = 0; i < VALUE_PER_LANE; i++) {
    if (i * 32 + lane < VALUE) partials[at + i * 32 + lane] = sums[r][i];
  }
  if (lane == 0) {
    partials[at + VALUE] = top[r];
    partials[at + VALUE + 1] = total[r];
  }
}
