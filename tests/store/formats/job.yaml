# The checkpoints beside it were made with the fake engine, and must never be made again.
# In format 1 the third row was refused for memory. In format 2 its answer is unfinished.
model: ./model
input: in.jsonl
sampling: {temperature: 0.7, max_tokens: 40}
steps:
  - {name: answer, prompt: "{{ prompt }}"}
  - {name: halves, python: "tools:halve"}
  - {name: half, explode: halves}
output: out/rows.jsonl
