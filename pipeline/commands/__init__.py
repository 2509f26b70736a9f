"""What each command other than `run` does. They print nothing: `cli/` does that."""
