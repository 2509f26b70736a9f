# Classification: `choices` lets the model give nothing but one of the labels.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: ../data/tickets.csv

name: label
system: |
  Label each support ticket with the team that should handle it.

  Ticket: I want a refund for the extra fee.
  Team: billing
  Ticket: The package went to the wrong house.
  Team: shipping
  Ticket: The handle of the pan is loose.
  Team: product
  Ticket: I am locked out of my profile.
  Team: account
prompt: "Ticket: {{ text }}\nTeam:"
choices: [billing, shipping, account, product]

output: ../out/tickets.jsonl
