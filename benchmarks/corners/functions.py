"""The user's code that the jobs name. It is copied beside each."""

import pipeline


def count_words(row: dict) -> int:
    return len(row["text"].split())


def ask(row: dict):
    return (yield pipeline.Ask(f"Say something on {row['text']}"))


def look_up(word: str) -> int:
    """Count the letters of a word."""
    return len(word)
