# UltraFeedback: two models answer each task, a third rates each answer, and the ratings make pairs.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: {path: ../data/tasks.jsonl, limit: 8}
sampling: {temperature: 0.7, max_tokens: 200}

steps:
  - {name: writer, explode: '["small", "large"]'}
  - &answer
    name: answer
    when: writer == "large"
    prompt: "{{ instruction }} Be brief."
  - <<: *answer
    when: writer == "small"
    model: HuggingFaceTB/SmolLM2-135M-Instruct
  - keep: _meta.answer.finish_reason == "stop"

  - name: rating
    model: HuggingFaceTB/SmolLM2-1.7B-Instruct
    messages:
      - role: user
        content: |-
          Task: {{ instruction }}

          Answer: {{ answer }}

          Rate the answer from 1 (wrong or off the task) to 5 (right and complete).
      - {role: assistant, content: "Rating:"}
    choices: [1, 2, 3, 4, 5]
    probabilities: true

output:
  path: ../out/preference
  format: preference
  prompt: "{{ instruction }} Be brief."
  completion: "{{ answer }}"
  score: _meta.rating.mean  # the expected rating, which tells two 5s apart
  margin: 0.03
  columns: {winner: writer, rating: _meta.rating.mean | round(2)}
