"""What each step feeds, and which prefixes are kept. No tensors."""
