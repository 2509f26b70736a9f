import time

from pipeline.records import Answer, EngineSettings, Model, Request, Sampling

MODEL = Model("/fake")


def settings(**options):
    return EngineSettings((MODEL,), **options)


def requests(count, cues=None, model=MODEL):
    """Sampled requests, of which the i-th ends in `cues[i]`."""
    return [
        Request(
            f"k{i}",
            model,
            [{"role": "user", "content": f"row {i} {(cues or {}).get(i, '')}"}],
            Sampling(temperature=1),
            seed=i,
        )
        for i in range(count)
    ]


def of(kind, events):
    return [event for event in events if isinstance(event, kind)]


def collect(worker, count, kind=Answer, seconds=60):
    """Every event, until there are `count` of one kind."""
    events, end = [], time.monotonic() + seconds
    while len(of(kind, events)) < count:
        assert time.monotonic() < end, events[-5:]
        events += worker.poll(0.1)
    return events


def by_key(events):
    answers = of(Answer, events)
    assert len({answer.key for answer in answers}) == len(answers), "a request was answered twice"
    return {answer.key: answer for answer in answers}


def wait_for(condition, seconds=30):
    end = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < end, "timed out"
        time.sleep(0.02)
    return result
