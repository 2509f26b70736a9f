"""The pure-MLX path beside mlx-lm's batch generator with its common prefix cached by hand.

    python -m benchmarks.pure [WORKLOAD ...] [--families llama qwen3_5 gemma4_text gpt_oss]

A family is a small random model with that family's real head sizes, and the tokenizer of --model.
The two engines take turns, so that a machine whose speed drifts treats them alike.
"""

import os
from dataclasses import replace

from benchmarks import harness
from pipeline.engine.baseline import MlxLm
from pipeline.engine.engine import Engine
from pipeline.records import EngineSettings, Model

if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("names", nargs="*", default=[*harness.FOUR, "rewrite"])
    parser.add_argument("--families", nargs="+", default=[None])
    options = parser.parse_args()
    os.environ |= harness.PURE_MLX
    for family in options.families:
        for name in options.names:
            batch = harness.requests(options, name)
            model, constraint = batch[0].model, batch[0].constraint
            if family:
                model = Model(harness.family_model(family, options.model))
                batch = [replace(request, model=model) for request in batch]
            settings = EngineSettings((model,), ((model, constraint),) if constraint else ())
            ours, theirs = Engine(settings), MlxLm(replace(settings, batch_size=64), batched=True)
            seconds, texts = harness.in_turns([ours, theirs], batch)
            harness.report(
                model=family or options.model,
                workload=name,
                layout=ours.step_loops[model].layout.name,
                seconds=seconds[0],
                mlx_lm=seconds[1],
                ratio=seconds[1] / seconds[0],
                agree=harness.agreeing(*texts),
            )
