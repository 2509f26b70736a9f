# The teacher writes messages for each intent, of which it knows only the name. It is asked in four
# ways, because one prompt soon repeats itself. No example is a message of Banking77.
model: {name: ../teacher, chat_template: false}
tables: {intents: intents.jsonl}
input: {path: intents.jsonl, repeat: 8}
sampling: {temperature: 1.0, min_p: 0.03, max_tokens: 40, stop: "\n"}
target: {rows: 150, by: intent}

steps:
  # Every intent gets the same mix, so that a message's style says nothing of its label.
  - name: way
    explode: '["list", "searches"] * 2 + ["opener", "manner"] * 10'

  - name: opener
    when: way == "opener"
    set: >-
      ["Why", "How", "Can I", "What", "I", "My", "Is there", "Where", "Please", "There", "Do you",
      "I need", "When", "Which", "The"] | random

  - name: answer
    when: way == "opener"
    prompt: |-
      Messages that customers typed into the support chat of a banking app, and their topics. The app has cards, transfers and several currencies.

      Topic: mortgage overpayment
      Message: Can I put some spare cash toward my home loan?

      Topic: branch opening hours
      Message: What time do you close on Saturday?

      Topic: cheque not cleared
      Message: I paid in a check last week and the money isn't there.

      Topic: overdraft interest
      Message: Why does it cost so much to be overdrawn?

      The app's other topics are: {{ intents | map(attribute="intent") | join("; ") }}.

      Topic: {{ intent }}
      Message: {{ opener }}
    accept: &says_something answer | wordcount >= 3

  - name: answer
    when: way == "manner"
    prompt: |-
      Messages that customers typed into the support chat of a banking app. The app has cards, transfers and several currencies.

      Topic: mortgage overpayment
      The customer asks if it is possible: Am I allowed to put spare cash toward my home loan?

      Topic: branch opening hours
      The customer gives an order: Tell me what time you close on Saturday.

      Topic: cheque not cleared
      The customer explains what happened: I paid in a check last week. The money still isn't there.

      Topic: overdraft interest
      The customer complains: It costs far too much to be overdrawn!

      Topic: paper statements
      The customer uses other words for it: Can you post me my account history?

      Topic: savings goal
      The customer asks how to do it: What are the steps to put money aside for a holiday?

      Topic: {{ intent }}
      The customer {{ ["asks how to do it", "asks if it is possible", "complains",
      "explains what happened", "gives an order", "uses other words for it"] | random }}:
    accept: *says_something

  # In a list the teacher sees what it has written, and goes on to something else.
  - name: answer
    when: way == "list"
    prompt: |-
      Customers of a banking app type short messages into its support chat. They seldom use the bank's own name for their topic, and each puts it in other words.

      Topic: mortgage overpayment
      - Can I pay off some of my mortgage early?
      - I have spare cash and want to put it toward my home loan.
      - Is there a penalty for paying extra on the house?
      - how much more than my monthly amount am I allowed to pay
      - What do I do to clear the mortgage sooner?

      Topic: branch opening hours
      - I need to come in on Saturday. When are you open?
      - What time do you close?
      - Tell me the hours of my nearest branch.
      - Will anyone be at the counter at 8 am?
      - Are your offices shut on holidays?

      Topic: cheque not cleared
      - I paid in a cheque last week and the money isn't there.
      - How long until my check goes through?
      - Why is my cheque still waiting?
      - The funds from a check I deposited are not available yet, please help.
      - My balance doesn't show the cheque.

      Topic: {{ intent }}
      -
    sampling: {max_tokens: 110, stop: "\n\n"}

  # A phrase brings new words for a third of a message's tokens.
  - name: answer
    when: way == "searches"
    prompt: |-
      The help centre of a banking app lists, for each topic, the different phrases that customers search for.

      Topic: mortgage overpayment
      Searches: pay off my mortgage early; put extra money toward my home loan; penalty for paying more; clear the loan sooner; lump sum on the house; overpay each month

      Topic: branch opening hours
      Searches: when are you open; what time do you close; open on Saturday; office hours on holidays; is the counter shut; visit in the evening

      Topic: cheque not cleared
      Searches: my cheque is still waiting; how long a check takes; deposited check not showing; funds from cheque unavailable; paid in but no money yet; check hasn't gone through

      Topic: {{ intent }}
      Searches:
    sampling: {max_tokens: 60}

  - name: text
    explode: >-
      ((opener or "") ~ answer).split(";" if way == "searches" else "\n-") | map("trim") | select | list
  - dedup: "{{ text | lower }}"

output:
  path: varied
  format: chat
  system: Classify messages.
  prompt: "{{ text }}"
  completion: "{{ intent }}"
