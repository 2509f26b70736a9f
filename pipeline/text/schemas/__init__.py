"""Rewrites a JSON Schema in the few keywords that a grammar engine enforces correctly.

Start at `support`, which knows each engine's limits. `reading` turns a subschema into a union of
`branches`, `solving` takes out what `not`, `oneOf` and `if` forbid, and `writing` makes a schema of
the result. None of this needs a tokenizer.
"""
