// Joins the partial results of attend.metal. A thread takes one element of one head of one token.
const int d = thread_position_in_grid.x;
const int head = thread_position_in_grid.y;
const int token = thread_position_in_grid.z;
if (d >= VALUE) return;

// A sink is one more score in the softmax, with no value.
float top = SINKS ? float(sinks[head]) : -1e30f;
float total = SINKS ? 1.0f : 0.0f;
float sum = 0.0f;
for (int i = bounds[token]; i < bounds[token + 1]; i++) {
  const size_t at = (size_t(order[i]) * HEADS + head) * (VALUE + 2);
  const float theirs = partials[at + VALUE], raised = max(top, theirs);
  const float shrink = exp(top - raised), weight = exp(theirs - raised);
  top = raised;
  total = total * shrink + weight * partials[at + VALUE + 1];
  sum = sum * shrink + weight * partials[at + d];
}
out[(size_t(token) * HEADS + head) * VALUE + d] = static_cast<T>(sum / total);
