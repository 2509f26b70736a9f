"""`pipeline.generate`: a run whose rows come from memory, and go back there. Start at `call.py`."""
