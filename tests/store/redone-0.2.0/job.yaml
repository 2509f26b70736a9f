# Release 0.2.0 made the files beside it with the fake engine, and they must never be made again.
# It ran this job with `temperature: 0.5` and `--redo draft`, then as it is with `--fresh`, and then
# with `--redo review` twice. In answers.sqlite, `generate` gave one row and two the stamp "old",
# and then the two were redone with "new".
model: ./model
input: in.jsonl
sampling: {temperature: 0.7, max_tokens: 40}
steps:
  - {name: part, explode: parts}
  - {name: draft, prompt: "{{ part }} {{ ['a', 'b', 'c'] | random }}", sampling: {n: 2}}
  - {name: review, prompt: "Review {{ draft }}"}
output: out/rows.jsonl
