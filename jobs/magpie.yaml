# Magpie: given only the opening of a user's turn, a chat model writes what a user might ask.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input:
  grid: {subject: [cooking, travel, science, history]}
  repeat: 6

steps:
  - name: question
    model: {chat_template: false}
    # SmolLM2's own format, cut where the user's words begin. Control tokens count here because
    # the job spells them out; in a row's text they would stay text.
    prompt: |
      <|im_start|>system
      You answer short questions about {{ subject }}.<|im_end|>
      <|im_start|>user
    sampling: {temperature: 0.9, min_p: 0.05, max_tokens: 48}
  - keep: question.strip().endswith("?")
  - dedup: "{{ question }}"

  - name: answer
    system: Answer in at most three sentences.
    prompt: "{{ question }}"
    sampling: {max_tokens: 160}
  - keep: _meta.answer.finish_reason == "stop"

output:
  path: ../out/magpie
  format: chat
  prompt: "{{ question }}"
  completion: "{{ answer }}"
