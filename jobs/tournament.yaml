# Four answers to each task meet in a knockout, and a larger model judges each pair. Who meets whom
# depends on who has won, which YAML cannot say, so a `python` step asks the judge.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: {path: ../data/tasks.jsonl, limit: 4}

steps:
  - name: draft
    prompt: "{{ instruction }} Be brief."
    sampling: {temperature: 0.8, n: 4, max_tokens: 200}
  - keep: _meta.draft.finish_reason == "stop"
  - {name: drafts, collect: draft}
  - name: winner
    python: "tournament:knockout"
    with: {task: instruction, answers: drafts}
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct

output:
  path: ../out/tournament
  format: chat
  prompt: "{{ instruction }} Be brief."
  completion: "{{ winner }}"
