# Questions and answers from a folder of documents, judged against their passage and filtered.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: ../data/handbook

steps:
  - name: passage
    chunk: text
    size: 280

  # The samples of one passage share its KV cache.
  - name: qa
    system: |
      Write one question that the passage answers, and its answer.

      Passage: Water tomatoes in the morning. Wet leaves at night invite disease.
      {"question": "When should you water tomatoes?", "answer": "Water them in the morning."}
    prompt: "Passage: {{ passage }}"
    schema: schemas/card.json
    sampling: {temperature: 0.7, min_p: 0.1, max_tokens: 90, n: 3}
  - dedup: "{{ qa.question }}"

  - name: verdict
    prompt: |-
      Passage: {{ passage }}

      Question: {{ qa.question }}
      Answer: {{ qa.answer }}

      Does the passage support this answer? Reply Yes or No.
    choices: ["Yes", "No"]
  - keep: verdict == "Yes"

output:
  path: ../out/documents.parquet
  columns: [path, passage, qa]
