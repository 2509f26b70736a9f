"""Which tokens a `Score` needs the probabilities of, and what they add up to. No tensors."""
