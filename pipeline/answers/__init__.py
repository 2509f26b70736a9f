"""What makes an answer whole, whichever model wrote it. Start at `whole.py`."""
