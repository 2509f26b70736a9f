# The teacher writes messages for each intent, of which it knows only the name.
model: ../teacher
tables: {intents: intents.jsonl}
# Intents alternate, because mlx_lm.lora makes each batch from neighbouring rows.
input: {path: intents.jsonl, repeat: 80}

steps:
  - name: text
    model: {chat_template: false}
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

  - {name: finished, keep: _meta.text.finish_reason == "stop" and text | wordcount >= 3}
  - {name: distinct, dedup: "{{ text }}", similarity: 0.8}
  # A message is kept if the teacher, reading it, finds the intent that it was written for.
  - name: guess
    messages:
      - {role: system, content: &system Classify messages.}
      - role: user
        content: &question |-
          Topics: {{ intents | map(attribute="intent") | join("; ") }}.

          A bank customer wrote: "{{ text | trim }}"
          Which topic fits best?
      - {role: assistant, content: 'The topic that fits best is "'}
    choices: intents | map(attribute="intent") | list
  - {name: consistent, keep: guess == intent}

  - {name: cap, cap: 24, by: intent}

output:
  path: data
  format: chat
  system: *system
  prompt: *question
  completion: 'The topic that fits best is "{{ intent }}".'
