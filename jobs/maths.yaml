# Rejection sampling: several solutions to each problem, and the shortest correct one is kept.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: ../data/problems.jsonl

steps:
  - name: solution
    messages:
      - {role: system, content: "Solve the problem in short steps. End with: The answer is N."}
      - {role: user, content: "A crate holds 5 bags of 3 lemons. 4 are sold. How many are left?"}
      - role: assistant
        content: The crate holds 5 * 3 = 15 lemons. 15 - 4 = 11 are left. The answer is 11.
      - {role: user, content: "{{ problem }}"}
    sampling: {temperature: 0.7, max_tokens: 120, n: 4}
  - name: correct
    python: checks:is_correct
  - keep: correct and _meta.solution.finish_reason == "stop"
  - best: -(solution | length)

output:
  path: ../out/maths
  format: chat
  prompt: "{{ problem }}"
  completion: "{{ solution }}"
