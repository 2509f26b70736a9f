"""The user's own Python: which version of it a job means, and where it runs."""
