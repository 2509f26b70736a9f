"""Text on its way in and out: chat templates, reasoning markers and grammars. No tensors."""
