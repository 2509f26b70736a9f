# Tool-calling transcripts: the model answers from the functions in harbour.py, and a transcript is
# kept if its answer holds the expected facts. Each assistant message becomes a line to train on.
model:
  name: HuggingFaceTB/SmolLM2-1.7B-Instruct
  chat_template: smollm2-tools.jinja  # leave this out for a model whose own template takes tools
input: {path: ../data/ferry.jsonl, id: question}
sampling: {temperature: 0.3, max_tokens: 120}

steps:
  - name: answer
    system: You work at the ticket desk of a ferry line.
    prompt: "{{ question }}"
    tools: [harbour:departures, harbour:fare]
    tool_choice: required
    tool_rounds: 2
  - keep: facts | reject("in", answer) | list | length == 0

output: {path: ../out/harbour, format: chat, each_turn: true}
