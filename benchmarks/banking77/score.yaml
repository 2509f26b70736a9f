# A trained student is asked as it was in training.
model: HuggingFaceTB/SmolLM2-135M-Instruct
tables: {intents: intents.jsonl}
input: test.jsonl
name: guess
system: Classify messages.
prompt: "{{ text | trim }}"
choices: intents | map(attribute="intent") | list
gold: intent
output: score.jsonl
