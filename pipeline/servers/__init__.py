"""A model on an OpenAI-compatible server. Start at `model.py`.

The `openai` package is slow to import, so only `client.py` does, and this file imports nothing.
"""
