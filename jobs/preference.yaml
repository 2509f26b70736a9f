# Preference pairs: four answers to each task are scored, and the best is set against the worst.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: {path: ../data/tasks.jsonl, limit: 8}

steps:
  - name: answer
    prompt: "{{ instruction }} Use at most 40 words."
    sampling: {temperature: 0.9, min_p: 0.05, max_tokens: 120, n: 4}
  - keep: _meta.answer.finish_reason == "stop"

  # A rule, since a model this small cannot judge. synth-mac.yaml shows a model as the judge.
  - name: excess
    set: "[answer.split() | length - 40, 0] | max"

output:
  path: ../out/preference
  format: preference
  prompt: "{{ instruction }} Use at most 40 words."
  completion: "{{ answer }}"
  score: -excess
  margin: 5
  conversational: true  # so that TRL applies the chat template
