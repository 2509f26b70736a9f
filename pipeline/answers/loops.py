"""Whether a text repeats itself as a model that is stuck does."""

LEAST_TOKENS = 200  # an answer of no more than this is never taken for a loop
WINDOW = 4000  # the latest characters of an answer that are enough to show one

_PROBE = 64


def has_loop(text: str) -> bool:
    for end in range(len(text), 0, -_PROBE):
        start = text.rfind(text[end - _PROBE : end], max(end - WINDOW, 0), end - 1)
        period = end - _PROBE - start
        length = max(3 * period, 400)
        if start >= 0 and end >= length + period:  # noqa: SIM102
            if text[end - length : end] == text[end - length - period : end - period]:
                return True
    return False
