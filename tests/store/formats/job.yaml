# The checkpoints beside it were made with the fake engine, and must never be made again.
# In format 1 the third row was refused for memory. From format 2 on its answer is unfinished.
# Format 3's was made with --fresh, so its answers are found only through the log of redos.
model: ./model
input: in.jsonl
sampling: {temperature: 0.7, max_tokens: 40}
steps:
  - {name: answer, prompt: "{{ prompt }}"}
  - {name: halves, python: "tools:halve"}
  - {name: half, explode: halves}
output: out/rows.jsonl
