# Evol-Instruct: each task is made harder over three rounds, and every version is answered.
model: HuggingFaceTB/SmolLM2-360M-Instruct
input: {path: ../data/tasks.jsonl, limit: 6}

steps:
  - while: true
    rounds: 3
    name: versions
    steps:
      - name: way
        set: '{"a constraint": 5, "a specific case": 3, "a step of reasoning": 2} | weighted'
      # A model this small answers a task that it is told to rewrite, so it continues a pattern.
      - name: addition
        model: {chat_template: false}
        prompt: |-
          Each task is made harder by one more sentence.

          Task: Describe how glass is made.
          Add a constraint: Use no more than three sentences.

          Task: Write a note to a neighbour.
          Add a specific case: Say that their dog has dug up your tulips.

          Task: Name two ways to heat a house.
          Add a step of reasoning: Then work out which is cheaper over ten years.

          Task: {{ instruction }}
          Add {{ way }}:
        regex: " [A-Z][^\\n.?]{15,90}[.]"
        sampling: {temperature: 0.6, max_tokens: 40}
      # Elimination, first half: a version that adds nothing is dropped, and the next round retries.
      - name: gains
        set: addition.lower().split() | reject("in", instruction.lower()) | list | length >= 3
      - {name: instruction, when: gains, set: instruction ~ addition}
  - name: task
    explode: versions | selectattr("gains") | map(attribute="instruction") | list

  # Second half: a task that the model refuses, or has next to nothing to say to.
  - {name: answer, prompt: "{{ task }}", sampling: {max_tokens: 250}}
  - keep: _meta.answer.finish_reason == "stop" and answer | wordcount > 5
  - keep: '"sorry" not in answer.lower() or answer | wordcount > 80'

output:
  path: ../out/evol-instruct
  format: chat
  prompt: "{{ task }}"
  completion: "{{ answer }}"
