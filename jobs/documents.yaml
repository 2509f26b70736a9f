# Questions and answers from a folder of documents, judged against their passage and filtered.
model: HuggingFaceTB/SmolLM2-360M-Instruct
# Markdown, PDF, Word, PowerPoint and HTML. All but the first need the `documents` extra.
input: {path: ../data/handbook, pages: true}

steps:
  - name: note
    chunk: text
    size: 280

  # The samples of one passage share its KV cache.
  - name: card
    system: |
      Write one question that the passage answers, and its answer.

      Passage: Water tomatoes in the morning. Wet leaves at night invite disease.
      {"question": "When should you water tomatoes?", "answer": "Water them in the morning."}
    prompt: "Passage: {{ note }}"
    schema: schemas/card.json
    sampling: {temperature: 0.7, min_p: 0.1, max_tokens: 90, n: 3}
  - dedup: "{{ card.question }}"

  # The free check goes first, so that the judge sees fewer rows.
  - name: support
    python: checks:support
  - keep: support >= 0.7

  # A judge this small passes nearly everything. Give this step a larger `model` for real work.
  - name: verdict
    model: {chat_template: false}
    prompt: |-
      Passage: Store knives dry, or they rust.
      Card: Why should spoons be frozen? Freezing keeps them sharp.
      The card matches the passage: no

      Passage: Sand the door before you paint it.
      Card: What should you do before painting a door? Sand it.
      The card matches the passage: yes

      Passage: Feed the goldfish once a day.
      Card: How often should you feed a goldfish? Once a day.
      The card matches the passage: yes

      Passage: Iron linen while it is damp.
      Card: How do you care for garden roses? Iron the roses while they are damp.
      The card matches the passage: no

      Passage: {{ note }}
      Card: {{ card.question }} {{ card.answer }}
      The card matches the passage:
    choices: ["yes", "no"]
    probabilities: true
  - keep: verdict == "yes"

output:
  path: ../out/documents.parquet
  columns: [path, page, note, card]
