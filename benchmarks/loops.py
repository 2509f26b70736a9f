"""How often, and how early, texts would be stopped as loops if a model wrote them.

    python -m benchmarks.loops                          # Python's standard library
    python -m benchmarks.loops songs/ answers.jsonl --field response

Each path is one kind of text: a folder with a text in each file, a JSON Lines file with one in each
line, or a single text. A text is cut to 2,048 tokens, and left out if it has 200 or fewer. It is
looked at every 32 tokens, as the engine looks at an answer, and once more whole.

On sound texts every alarm is false, and on looping ones the rate is the recall. Beside the
project's test stands the simplest one: whether the text ends in an exact cycle.
"""

import argparse
import json
import statistics
import sysconfig
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from scipy.stats import binomtest
from tokenizers import Tokenizer

from benchmarks import harness
from pipeline.answers.loops import LEAST_TOKENS, WINDOW, has_loop
from pipeline.records.requests import ANSWER_TOKENS
from pipeline.text.watches import LOOK_INTERVAL


def ends_in_a_cycle(text: str) -> bool:
    """Whether the text ends in three or more exact copies, of 400 characters or more in all."""
    tail = text[-100:]
    earlier = text.rfind(tail, 0, -1)
    period = len(text) - len(tail) - earlier
    cycle = text[-max(400, 3 * period) :]
    if earlier < 0 or len(cycle) < max(400, 3 * period):
        return False
    return cycle[period:] == cycle[:-period]


def read_texts(path: Path, field: str, pattern: str) -> Iterator[str]:
    if path.is_dir():
        for file in sorted(filter(Path.is_file, path.glob(pattern))):
            yield file.read_text("utf-8", errors="replace")
    elif path.suffix == ".jsonl":
        with path.open(encoding="utf-8") as lines:
            yield from (json.loads(line)[field] for line in lines)
    else:
        yield path.read_text("utf-8", errors="replace")


def token_ends(text: str, tokenizer: Tokenizer | None) -> list[int]:
    """Where each token ends. With no tokenizer, a token is four characters."""
    if tokenizer is None:
        return list(range(4, len(text) + 1, 4))[:ANSWER_TOKENS]
    offsets = tokenizer.encode(text, add_special_tokens=False).offsets
    return [end for _, end in offsets[:ANSWER_TOKENS]]


def tokens_to_alarm(test: Callable[[str], bool], text: str, ends: list[int]) -> int | None:
    for tokens in range(LEAST_TOKENS + 1, len(ends), LOOK_INTERVAL):
        if test(text[: ends[tokens - 1]][-WINDOW:]):
            return tokens
    if test(text[: ends[-1]]):
        return len(ends)
    return None


def measure(kind: str, test: Callable[[str], bool], texts: list[tuple[str, list[int]]]) -> None:
    started = time.process_time()
    stops = [tokens_to_alarm(test, text, ends) for text, ends in texts]
    seconds = time.process_time() - started
    alarms = [stop for stop in stops if stop]
    tokens = sum(stop or len(ends) for stop, (_, ends) in zip(stops, texts, strict=True))
    interval = binomtest(len(alarms), len(texts)).proportion_ci(method="wilson")
    harness.report(
        kind=kind,
        test=test.__name__,
        texts=len(texts),
        alarms=len(alarms),
        percent=100 * len(alarms) / len(texts),
        interval_95=f"{interval.low:.2%} to {interval.high:.2%}",
        median_tokens_to_alarm=statistics.median(alarms) if alarms else None,
        cpu_microseconds_a_token=1e6 * seconds / tokens,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("paths", nargs="*", type=Path)
    parser.add_argument("--field", default="text", help="the text's key in a JSON Lines file")
    parser.add_argument("--tokenizer", help="a tokenizer.json to count tokens with")
    options = parser.parse_args()
    tokenizer = Tokenizer.from_file(options.tokenizer) if options.tokenizer else None
    pattern = "**/*" if options.paths else "*.py"
    for path in options.paths or [Path(sysconfig.get_path("stdlib"))]:
        if not path.exists():
            parser.error(f"{path} does not exist")
        texts = []
        for text in read_texts(path, options.field, pattern):
            ends = token_ends(text, tokenizer)
            if len(ends) > LEAST_TOKENS:
                texts.append((text, ends))
        if not texts:
            parser.error(f"{path} has no text of more than {LEAST_TOKENS} tokens")
        for test in has_loop, ends_in_a_cycle:
            measure(path.name, test, texts)


if __name__ == "__main__":
    main()
