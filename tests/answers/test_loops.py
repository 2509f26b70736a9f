import bisect
import itertools
import json
import random
import string

import pytest

from pipeline.answers.loops import WINDOW, has_loop

SENTENCES = [
    "The harbour is busiest in the hour before dawn.",
    "Most of the boats come back with their holds half empty.",
    "Nobody on the quay remembers a colder spring than this one.",
    "It is important to keep the nets dry and out of the sun.",
]
CHINESE = [
    "港口在天亮之前最为繁忙。",
    "大多数渔船回来时只装了一半。",
    "没有人记得比今年更冷的春天。",
]
CHORUS = "So haul away, my weary friends, and let the lantern burn,\n" * 2 + (
    "The tide that takes us out tonight will bring us in its turn.\n"
)


def prose(characters, seed=0):
    """Words that never repeat, in a text of exactly this length."""
    rng = random.Random(seed)
    letters = (rng.choices(string.ascii_lowercase, k=rng.randint(2, 8)) for _ in range(characters))
    return " ".join(map("".join, itertools.islice(letters, characters // 3 + 1)))[:characters]


def shuffled(items, count):
    return random.Random(0).choices(items, k=count)


def numbered(items, marker="{}. "):
    return "\n".join(marker.format(number) + item for number, item in enumerate(items, 1))


def markdown(rows):
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in rows)


def html(rows):
    cells = ("".join(f"    <td>{cell}</td>\n" for cell in row) for row in rows)
    return "".join(f"  <tr>\n{row}  </tr>\n" for row in cells)


def csv(rows):
    return "\n".join(",".join(map(str, row)) for row in rows)


def records(rows):
    columns = [f"column_{letter}" for letter in string.ascii_lowercase]
    return json.dumps([dict(zip(columns, row, strict=False)) for row in rows], indent=2)


LOOPS = {
    "one letter": "a" * 300,
    "one digit": "0" * 450,
    "spaces": " " * 450,
    "blank lines": "\n" * 450,
    "emoji": "🎉🎊" * 230,
    "one word": "very " * 150,
    "capitals": "THE END. " * 130,
    "one sentence": (SENTENCES[0] + " ") * 12,
    "one paragraph": (" ".join(SENTENCES) + "\n\n") * 5,
    "sentences in any order": " ".join(shuffled(SENTENCES, 30)),
    "one item, numbered": numbered([SENTENCES[1]] * 10),
    "items in any order, numbered": numbered(shuffled(SENTENCES, 30)),
    "headings, numbered": numbered(["Summary"] * 80, "### {}) "),
    "steps of few words": numbered(["5 / 10 = 5 / 10, so X = 0.5"] * 45, "Step {}: "),
    "steps": numbered([SENTENCES[3]] * 18, "Step {}: "),
    "a short formula": "y = 2*a^2 - 2*a^2\n\n" * 26,
    "a short template": "".join(f"Then we wait for {n * n} more days.\n" for n in range(26)),
    "runaway sums": "".join(f"So the total is now {3**n} hours of work.\n" for n in range(40)),
    "counting": ", ".join(map(str, range(210))),
    "counting in fives": "\n".join(f"Day {n}" for n in range(0, 1050, 5)),
    "Chinese": CHINESE[0] * 40,
    "Chinese in any order": "".join(shuffled(CHINESE, 90)),
    "Chinese, numbered": numbered([CHINESE[1]] * 40, "{}、"),
    "Thai": "เรือกลับเข้าฝั่งก่อนรุ่งสาง" * 25,
    "Hindi": "नावें सुबह से पहले लौट आती हैं। " * 20,
    "Russian": "Лодки возвращаются до рассвета. " * 20,
    "a line of code": "def clean(name):\n" + '    name = name.replace("-", "_")\n' * 30,
    "a JSON record": json.dumps([{"port": "Bergen", "boats": [4, 9]}] * 20, indent=2),
    "a table's row": markdown([["Bergen", "Norway", 12]] * 40),
}

TABLES = {
    "multiplication": [[a * b for b in range(1, 21)] for a in range(1, 21)],
    "identity": [[int(a == b) for b in range(15)] for a in range(15)],
    "truth": [[*row, all(row)] for row in itertools.product([True, False], repeat=6)],
    "squares": [[n, n * n] for n in range(300)],
    "features": [[prose(8, n), *random.Random(n).choices(["yes", "no"], k=8)] for n in range(60)],
}

SOUND = {
    "empty": "",
    "shorter than a passage": "Yes.",
    "half a surrogate pair": "\ud83c" + prose(900),
    "a number too long for int": "".join(random.Random(0).choices(string.digits, k=5000)),
    "prose": prose(20_000),
    "a chorus after each verse": "\n".join(prose(150, n) + "\n\n" + CHORUS for n in range(12)),
    "a chorus twice at the end": "".join(prose(150, n) + CHORUS for n in range(3)) + CHORUS,
    "a response after each line": "\n".join(prose(30, n) + SENTENCES[0] for n in range(40)),
    "a cumulative song": "\n\n".join(
        "\n".join(prose(30, line) for line in range(verse, -1, -1)) for verse in range(12)
    ),
    "a draft and its fair copy": prose(2000) + "\n\nHere it is again:\n\n" + prose(2000),
    "a quotation that returns": "".join(prose(600) + prose(1500, n) for n in range(1, 5)),
    "counting to a hundred": ", ".join(map(str, range(1, 101))),
    "times tables": "\n".join(f"{a} x {b} = {a * b}" for a in range(1, 13) for b in range(1, 13)),
    "rows with one remark": markdown([n, SENTENCES[3], 3 * n] for n in range(80)),
    "records with one remark": records([n, SENTENCES[3]] for n in range(80)),
    "CSV with one remark": "".join(f"{n},the order came on time,{n * 7}\n" for n in range(80)),
    "YAML with one remark": "".join(f"- id: {n}\n  note: {SENTENCES[3]}\n" for n in range(80)),
    "similar lines of code": "".join(f'print("the value of it is", {n})\n' for n in range(80)),
    "a table in words": "".join(
        f"In year {n}, the balance grows to ${1000 * 1.05**n:,.2f} after interest.\n"
        for n in range(1, 31)
    ),
    "similar functions": "".join(
        f'def add_{n}(x):\n    """Return the sum of x and {n}."""\n    return x + {n}\n\n'
        for n in range(60)
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_is_found_wherever_it_stands(name):
    assert has_loop(LOOPS[name])
    assert has_loop(f"{prose(WINDOW)}\n{LOOPS[name]}\n{prose(WINDOW, seed=1)}")


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_text_has_no_loop(name):
    assert not has_loop(SOUND[name])


@pytest.mark.parametrize("render", [markdown, html, csv, records])
@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_no_loop(name, render):
    assert not has_loop(render(TABLES[name]))


@pytest.mark.parametrize("period", [1, 2, 7, 31, 32, 33, 255, 256, 257, 750, 751, 1501, 2200])
def test_a_cycle_of_any_period_shows_within_the_window(period):
    text = prose(period) * (WINDOW // period + 1)
    assert has_loop(text[-WINDOW:])


@pytest.mark.parametrize("name", LOOPS)
def test_no_text_around_a_loop_hides_it(name):
    """The shortest window that shows the loop is where an edge could make the difference."""
    text = LOOPS[name]
    rng = random.Random(name)
    end = bisect.bisect(range(len(text)), False, key=lambda end: has_loop(text[:end]))
    start = bisect.bisect(range(end), False, key=lambda start: not has_loop(text[start:end])) - 1
    window = text[start:end]
    assert has_loop(window)
    for _ in range(20):
        before = "".join(rng.choices("\n 17.a|#", k=rng.randrange(4)))
        after = "".join(rng.choices("\n 17.a|#", k=rng.randrange(4)))
        assert has_loop(before + window + after), (before, after)
