# Rejection sampling: sample many solutions of each problem, and keep the first two that are right.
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
    sampling: {temperature: 0.7, max_tokens: 120, n: 16}
  - keep: _meta.solution.finish_reason == "stop"
  - name: number
    set: solution | replace(",", "") | regex_search("(-?[0-9]+(?:[.][0-9]+)?)[^0-9]*$") | float(none)
  - keep: number == answer
  - cap: 2  # so that easy problems do not crowd out hard ones
    by: problem

output:
  path: ../out/rejection-sampling
  format: chat
  prompt: "{{ problem }}"
  completion: "{{ solution }}"
