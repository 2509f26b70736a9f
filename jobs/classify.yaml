# Classification: `choices` lets the model give nothing but one of the labels.
model:
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  chat_template: false  # a model this small continues a pattern better than it follows orders
input: ../data/tickets.csv

steps:
  - name: choice
    prompt: |-
      Support tickets and their topics: billing, shipping, account or product.

      Ticket: The package went to the wrong house.
      Topic: shipping

      Ticket: I am locked out of my profile.
      Topic: account

      Ticket: The handle of the pan is loose.
      Topic: product

      Ticket: I want a refund for the extra fee.
      Topic: billing

      Ticket: {{ text }}
      Topic:
    choices: [" billing", " shipping", " account", " product"]  # the space is part of the token
  - name: label
    set: choice | trim

output:
  path: ../out/tickets.jsonl
  columns: [id, text, expected, label]
