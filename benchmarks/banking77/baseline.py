"""Banking77 with no model: a message gets the intent whose name is nearest to it by TF-IDF.

    python -m benchmarks.banking77.baseline test.csv

It scores the messages that the students are scored on, for each choice of intents.
"""

import argparse
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from benchmarks import harness
from benchmarks.banking77 import tables

STRIDE = 8  # through the intents in alphabetical order


def messages_to_score(test_set: Path, offset: int) -> list[dict[str, str]]:
    """The messages of every eighth intent."""
    rows = [
        {"text": text, "intent": category.lower().replace("_", " ")}
        for text, category in harness.labelled_texts(test_set, "text", "category")
    ]
    intents = intents_of(rows)[offset::STRIDE]
    return [row for row in rows if row["intent"] in intents]


def intents_of(rows: list[dict[str, str]]) -> list[str]:
    return sorted({row["intent"] for row in rows})


def spellings() -> TfidfVectorizer:
    return TfidfVectorizer(analyzer="char_wb", ngram_range=(3, 5))


def nearest_name_is_right(rows: list[dict[str, str]]) -> np.ndarray:
    """The weights come from the names alone, which are all that the teacher is told."""
    intents = intents_of(rows)
    vectorizer = spellings()
    names = vectorizer.fit_transform(intents)
    messages = vectorizer.transform([row["text"] for row in rows])
    nearest = (messages @ names.T).toarray().argmax(axis=1)
    return np.array(intents)[nearest] == [row["intent"] for row in rows]


def regression_is_right(chats: list[dict], rows: list[dict[str, str]]) -> np.ndarray:
    """The simplest student: a logistic regression, trained on the generated conversations."""
    texts, intents = ([chat["messages"][turn]["content"] for chat in chats] for turn in (-2, -1))
    student = make_pipeline(spellings(), LogisticRegression(C=10, max_iter=300)).fit(texts, intents)
    return student.predict([row["text"] for row in rows]) == [row["intent"] for row in rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("test_set", type=Path)
    test_set = parser.parse_args().test_set
    for offset in range(STRIDE):
        right = nearest_name_is_right(messages_to_score(test_set, offset))
        tables.accuracies({f"offset {offset}": [right]})
