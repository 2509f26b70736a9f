# Self-consistency: with no answer key, keep a solution where most samples reach the same number.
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
    sampling: {temperature: 0.7, max_tokens: 120, n: 5}
  - keep: _meta.solution.finish_reason == "stop"
  - name: number
    set: solution | replace(",", "") | regex_search("(-?[0-9]+(?:[.][0-9]+)?)[^0-9]*$") | float(none)
  - vote: number
    name: agreement
    gold: answer  # only to measure how far agreement can be trusted
  - keep: agreement >= 0.6

output:
  path: ../out/self-consistency
  format: chat
  prompt: "{{ problem }}"
  completion: "{{ solution }}"
  columns: [agreement]
