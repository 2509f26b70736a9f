# For a Mac with 16 GB: a 4-bit model (a 3 GB download) writes questions, answers them and
# judges the answers, until 200 are good. Raise `target`, and the run goes on from there.
model: mlx-community/Qwen3.5-4B-4bit
input: {path: ../data/notes.jsonl, repeat: 20}
sampling: {temperature: 0.7, top_p: 0.8, top_k: 20}

steps:
  - name: ask
    thinking: false
    system: You write study questions that need understanding, not only recall.
    prompt: |-
      Note: {{ note }}

      Write one question that {{ ["a child", "a student", "a sceptic", "an engineer"] | random }}
      might ask on this topic. It must make sense without the note.
    schema:
      type: object
      properties:
        question: {type: string}
      required: [question]
    sampling: {temperature: 1.0, max_tokens: 100}
  - dedup: "{{ ask.question }}"
    similarity: 0.7

  - name: answer
    thinking: false
    system: Answer accurately, in one short paragraph.
    prompt: "{{ ask.question }}"
    sampling: {max_tokens: 400}
  - keep: _meta.answer.finish_reason == "stop"

  - name: review
    thinking: {budget: 300}
    system: Score the answer from 1 (wrong or unclear) to 5 (correct, complete and clear).
    prompt: "Question: {{ ask.question }}\n\nAnswer: {{ answer }}"
    schema: schemas/score.json
    sampling: {max_tokens: 400}
  - keep: review.score >= 4

target: 200
output:
  path: ../out/tutor
  format: chat
  prompt: "{{ ask.question }}"
  completion: "{{ answer }}"
  split: {valid: 0.1}
