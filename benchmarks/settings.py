"""One workload under several `run:` settings, each against the first.

    python -m benchmarks.settings docqa {} '{"batch_size": 8}' '{"attention": "fused"}'
    python -m benchmarks.settings rewrite '{"speculate": "off"}' '{"speculate": "ngram"}'

The settings are those of `EngineSettings`, and `draft` is a model's name. All engines stay loaded
and take steps in turn, so that a machine whose speed drifts treats them alike.
"""

import json
from dataclasses import replace

from benchmarks import harness
from pipeline.engine.engine import Engine
from pipeline.records import EngineSettings, Model
from pipeline.system import hub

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
    engines = [
        Engine(replace(base, **s | ({"draft": hub.pin(Model(s["draft"]))} if "draft" in s else {})))
        for s in options.settings
    ]
    seconds, texts = harness.in_turns(engines, batch)
    for index, (engine, settings) in enumerate(zip(engines, options.settings, strict=True)):
        usage, limits = engine.usage, engine.step_loops[model].scheduler.limits
        harness.report(
            workload=options.name,
            settings=settings,
            chosen=[
                engine.step_loops[model].layout.name,
                limits.batch_size,
                limits.prefill_step,
            ],
            seconds=seconds[index],
            speed_up=seconds[0] / seconds[index],
            agree=harness.agreeing(texts[0], texts[index]),
            steps=usage.steps,
            accepted=f"{usage.draft_accepted}/{usage.drafted}",
        )
