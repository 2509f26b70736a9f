# Study notes in, flashcards out, as a chat dataset that `mlx_lm.lora` can train on.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: ../data/notes.jsonl

steps:
  - name: card
    # Every row begins with this text, so it is computed once.
    system: |
      You turn a study note into a flashcard. The question names its subject and makes sense
      without the note. The answer is one full sentence that uses only facts from the note.

      Note: Owls fly almost silently because their feathers have soft edges.
      {"question": "Why do owls fly so quietly?", "answer": "Owls fly quietly because their feathers have soft edges."}

      Note: Glass is made by melting sand at a very high temperature.
      {"question": "How is glass made?", "answer": "Glass is made by melting sand."}

      Note: Carrots are orange because they are rich in carotene.
      {"question": "Why are carrots orange?", "answer": "Carrots are orange because they are rich in carotene."}

      Note: The Eiffel Tower was finished in 1889, for a world's fair in Paris.
      {"question": "When was the Eiffel Tower finished?", "answer": "The Eiffel Tower was finished in 1889."}

      Note: A thermostat is a device that keeps a room at a steady temperature.
      {"question": "What does a thermostat do?", "answer": "A thermostat keeps a room at a steady temperature."}
    prompt: "Note: {{ note }}"
    schema: schemas/card.json
    sampling: {temperature: 0.5, min_p: 0.1, max_tokens: 80, n: 3, logprobs: true}

  # A small model makes things up, so measure how much of each card its note supports.
  - name: support
    python: checks:support
  - keep: support >= 0.8

  # Of each note's cards, the one that the model found likeliest.
  - best: _meta.card.logprobs | sum(attribute="logprob") / _meta.card.completion_tokens
  - dedup: "{{ card.question }}"

output:
  path: ../out/flashcards
  format: chat
  prompt: "{{ card.question }}"
  completion: "{{ card.answer }}"
  columns: [subject]
  split: {valid: 0.1}
