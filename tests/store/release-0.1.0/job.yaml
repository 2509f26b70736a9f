# Uses every part of a request's key. The checkpoint beside it was made with the fake engine.
model: {name: ./model, kv_bits: 8, template_args: {mood: calm}, eos_tokens: [END]}
input: {path: in.jsonl, repeat: 2}
tables: {seeds: in.jsonl}
sampling: {temperature: 0.7, top_p: 0.9, max_tokens: 50, stop: STOP, logit_bias: {5: -1}, seed: 3}
steps:
  - name: qa
    system: You write questions.
    prompt: "{{ topic }}, unlike {{ (seeds | random).topic }} [[flaky]]"
    schema: {type: object, properties: {questions: {type: array, items: {type: string}}}}
    sampling: {n: 2}
    thinking: {budget: 10}
  - {explode: qa.questions, name: question}
  - {name: chat, turns: ["{{ question }}", "Why?"]}
output: out/rows.jsonl
