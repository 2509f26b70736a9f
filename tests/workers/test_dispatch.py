import random
from collections import Counter, defaultdict

import pytest

from pipeline.records import Request
from pipeline.workers.cluster.dispatch import Dispatcher
from tests.workers.helpers import MODEL, requests


def ask(key, *contents, priority=0):
    messages = [{"role": "user", "content": content} for content in contents]
    return Request(key, MODEL, messages, priority=priority)


def cluster(*names):
    dispatcher = Dispatcher()
    for name in names:
        dispatcher.join(name)
    return dispatcher


def finish(dispatcher, speeds, quota):
    """Who answers each key, when each worker answers so many in a round."""
    answered = {}
    while [dispatcher.take(name, quota) for name in speeds] and any(dispatcher.assigned.values()):
        for name, speed in speeds.items():
            for key in list(dispatcher.assigned[name])[:speed]:
                assert dispatcher.remove(key)
                answered[key] = name
    return answered


def test_questions_on_one_document_go_to_one_worker():
    system = "Answer from the text. " * 30
    batch = [
        ask(f"{d}/{q}", system, f"{d} text " * 99 + str(q)) for d in range(50) for q in range(7)
    ]
    random.Random(0).shuffle(batch)
    dispatcher, workers = cluster("a", "b", "c"), defaultdict(set)
    dispatcher.add(batch)
    answered = finish(dispatcher, {"a": 8, "b": 8, "c": 8}, quota=64)
    for key, name in answered.items():
        workers[key.partition("/")[0]].add(name)
    assert len(answered) == 350 and min(Counter(answered.values()).values()) > 90
    assert sum(len(names) > 1 for names in workers.values()) <= 2


def test_a_later_turn_follows_its_conversation():
    dispatcher, openings = cluster("a", "b"), [f"{i} opening " * 30 for i in range(40)]
    dispatcher.add(ask(str(i), text) for i, text in enumerate(openings))
    first = finish(dispatcher, {"a": 4, "b": 4}, quota=8)
    dispatcher.add(ask(str(i), text, "reply", "next") for i, text in enumerate(openings))
    second = finish(dispatcher, {"b": 4, "a": 4}, quota=8)
    assert sum(first[key] == second[key] for key in first) >= 36


def test_a_faster_worker_takes_more_even_of_one_prefix():
    dispatcher = cluster("fast", "slow")
    dispatcher.add(ask(str(i), "examples " * 99, str(i)) for i in range(1000))
    assert 720 < Counter(finish(dispatcher, {"fast": 9, "slow": 3}, 24).values())["fast"] < 780


def test_later_steps_go_first():
    dispatcher = cluster("a")
    dispatcher.add([*requests(50), ask("judge", "z", priority=1)])
    assert dispatcher.take("a", 4)[0].key == "judge"


def test_only_what_has_not_begun_is_recalled():
    dispatcher = cluster("slow")
    dispatcher.add(requests(8))
    dispatcher.take("slow", 8)
    dispatcher.join("idle")
    assert dispatcher.recall("slow", running={"k0", "k1", "k2", "k7"}) == ["k5", "k6"]
    assert [request.key for request in dispatcher.take("idle", 8)] == ["k5", "k6"]


@pytest.mark.parametrize("seed", range(30))
def test_each_request_is_answered_once_whoever_leaves(seed):
    rng, dispatcher, done = random.Random(seed), cluster("a", "b", "c"), []
    for i in range(300):
        name = rng.choice("abc")
        dispatcher.add([ask(str(i), str(rng.randrange(5)) * 300, str(i), priority=i % 2)])
        match rng.randrange(12):
            case 0:
                dispatcher.leave(name)
                dispatcher.join(name)
            case 1:
                dispatcher.recall(name, running=())
            case 2 | 3:
                dispatcher.take(name, rng.randint(1, 20))
            case 4 | 5 if dispatcher.remove(key := str(rng.randint(0, i))):
                done.append(key)
    done += finish(dispatcher, dict.fromkeys("abc", 3), quota=6)
    assert sorted(map(int, done)) == list(range(300))
