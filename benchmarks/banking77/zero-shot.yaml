# A model that has not been trained is told the intents.
model: HuggingFaceTB/SmolLM2-135M-Instruct
tables: {intents: intents.jsonl}
input: test.jsonl
steps:
  - name: guess
    messages:
      - {role: system, content: Classify messages.}
      - role: user
        content: |-
          Topics: {{ intents | map(attribute="intent") | join("; ") }}.

          A bank customer wrote: "{{ text | trim }}"
          Which topic fits best?
      - {role: assistant, content: 'The topic that fits best is "'}
    choices: intents | map(attribute="intent") | list
    gold: intent
output: zero-shot.jsonl
