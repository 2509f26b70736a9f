"""Three KV layouts. Each stores keys and values, and runs the model's forward pass over them.

Their interface is in `layout.py`.
"""
