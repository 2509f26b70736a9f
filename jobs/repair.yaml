# Write, test, repair: a function that fails its tests goes back to the model with the error.
# The checker runs what the model wrote, with your permissions.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: ../data/functions.jsonl
sampling: {temperature: 0.6, max_tokens: 160, stop: "\n```"}

steps:
  - name: code
    messages:
      - {role: user, content: "Write a Python function {{ signature }} that {{ purpose }}"}
      - {role: assistant, content: "```python"}
  - {name: error, python: "checks:run_tests"}
  - while: error
    rounds: 3
    name: repairs
    steps:
      - name: code
        messages:
          - role: user
            content: |-
              A Python function {{ signature }} {{ purpose }} This attempt is wrong:
              ```python{{ code }}
              ```
              {{ error }}
              Write it again, in another way.
          - {role: assistant, content: "```python"}
      - {name: error, python: "checks:run_tests"}
  - keep: not error

output:
  path: ../out/repair
  format: chat
  prompt: "Write a Python function {{ signature }} that {{ purpose }}"
  completion: "```python{{ code }}\n```"
