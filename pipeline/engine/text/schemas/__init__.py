"""Rewrites a JSON Schema in the few keywords that a grammar engine enforces correctly.

`document` resolves references, `reading` turns a subschema into a union of `branches`, `negation`
takes out what `not` and `oneOf` forbid, and `writing` makes a schema of the result. `support` knows
which engine can take it. No tokenizer is needed.
"""
