# A balanced classification set. A small model labels every ticket, a larger one only those that
# it was unsure of, and no label gets more than four rows.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  chat_template: false  # a model this small continues a pattern better than it follows orders
input: ../data/tickets.csv

steps:
  - &label
    name: label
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
    choices: [billing, shipping, account, product]
    probabilities: true
    gold: expected
  - <<: *label
    when: _meta.label.confidence < 0.8
    model: {name: HuggingFaceTB/SmolLM2-1.7B-Instruct, chat_template: false}
  - {cap: 4, by: label}

output:
  path: ../out/tickets.jsonl
  columns: [id, text, label]
