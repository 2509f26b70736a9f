"""A module for each format, with a function `read` that takes a `Task` and yields its parts.

Only the worker process imports them, since their libraries are optional and may hang or crash.
"""
