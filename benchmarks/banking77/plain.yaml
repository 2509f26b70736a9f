# The simplest job, for comparison: one prompt, and no filter.
model: {name: ../teacher, chat_template: false}
input: {path: intents.jsonl, repeat: 300}
name: text
prompt: |-
  Messages that customers typed into the support chat of a banking app, and their topics.

  Topic: mortgage overpayment
  Message: Can I pay off some of my mortgage early?

  Topic: branch opening hours
  Message: I need to come in on Saturday. When are you open?

  Topic: paper statements
  Message: Please stop sending me statements by post.

  Topic: overdraft interest
  Message: Why is the interest on my overdraft so high this month?

  Topic: {{ intent }}
  Message:
sampling: {temperature: 1.0, min_p: 0.03, max_tokens: 40, stop: "\n"}
target: {rows: 150, by: intent}

output:
  path: plain
  format: chat
  system: Classify messages.
  prompt: "{{ text | trim }}"
  completion: "{{ intent }}"
