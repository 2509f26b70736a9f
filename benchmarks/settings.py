"""One workload under several `run:` settings, each against the first.

    python -m benchmarks.settings docqa {} '{"batch_size": 8}' '{"attention": "fused"}'
    python -m benchmarks.settings rewrite '{"speculate": "off"}' '{"speculate": "ngram"}'

The settings are those of `EngineSettings`, and `draft` is a model's name. All engines stay loaded
and take steps in turn, so that a machine whose speed drifts treats them alike.
"""

import json
import time
from dataclasses import replace

from benchmarks import harness
from pipeline import hub
from pipeline.engine.pool import Pool
from pipeline.records import EngineSettings, Model

if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("name")
    parser.add_argument("settings", nargs="+", type=json.loads)
    parser.add_argument("--max-tokens", type=int)
    options = parser.parse_args()
    sampling = {"max_tokens": options.max_tokens} if options.max_tokens else {}
    batch = harness.requests(options, options.name, **sampling)
    model, constraint = batch[0].model, batch[0].constraint
    base = EngineSettings((model,), ((model, constraint),) if constraint else (), memory=0.9)
    pools = [
        Pool(replace(base, **s | ({"draft": hub.pin(Model(s["draft"]))} if "draft" in s else {})))
        for s in options.settings
    ]
    seconds, texts = dict.fromkeys(pools, 0.0), {pool: dict[str, str]() for pool in pools}
    for pool in pools:
        pool.submit(batch)
    while busy := [pool for pool in pools if pool.pending]:
        pool = min(busy, key=seconds.__getitem__)
        started = time.perf_counter()
        while pool.pending and time.perf_counter() < started + 0.25:
            texts[pool] |= {answer.key: answer.text for answer in pool.step()}
        seconds[pool] += time.perf_counter() - started
    for pool, settings in zip(pools, options.settings, strict=True):
        usage, limits = pool.usage, pool.generators[model].scheduler.limits
        harness.report(
            workload=options.name,
            settings=settings,
            chosen=[
                pool.generators[model].runner.layout.name,
                limits.batch_size,
                limits.prefill_step,
            ],
            seconds=seconds[pool],
            speed_up=seconds[pools[0]] / seconds[pool],
            agree=harness.agreeing(*(sorted(texts[p].items()) for p in (pools[0], pool))),
            steps=usage.steps,
            accepted=f"{usage.draft_accepted}/{usage.drafted}",
        )
