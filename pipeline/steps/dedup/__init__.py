"""The `dedup` step, and its four ways of comparing texts."""
