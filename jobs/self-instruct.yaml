# Self-Instruct: new tasks in the style of random seed tasks, until 20 distinct ones are answered.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: {repeat: 200}
tables: {seeds: ../data/tasks.jsonl}

steps:
  - name: task
    model: {chat_template: false}  # a list is easier to continue than to ask for
    prompt: |-
      A list of varied tasks for an assistant:
      {% for seed in seeds | sample(4) %}- {{ seed.instruction }}
      {% endfor %}-
    regex: " [A-Z][^\\n.?]{20,120}[.?]"
    sampling: {temperature: 0.9, min_p: 0.05, max_tokens: 40}
  - name: instruction
    set: task | trim
  - keep: instruction not in seeds | map(attribute="instruction")
  - dedup: "{{ instruction }}"
    similarity: 0.6

  - name: answer
    system: Answer in at most three sentences.
    prompt: "{{ instruction }}"
    sampling: {max_tokens: 160}
  - keep: _meta.answer.finish_reason == "stop"

target: 20
output:
  path: ../out/self-instruct.jsonl
  columns: [instruction, answer]
