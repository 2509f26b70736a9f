"""A model on an OpenAI-compatible server. Start at `model.py`.

All that sets one server apart from another is in the table in `differences.py`.
"""
