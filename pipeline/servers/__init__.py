"""A model on an OpenAI-compatible server. Start at `model.py`.

All that sets one server apart from another is in the table in `differences.py`.

The `openai` package is slow to import, so only `client.py` does, and this file imports nothing.
"""
