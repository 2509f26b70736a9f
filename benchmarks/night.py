"""Simulates a night's engine on a Mac, with the sizes of real models.

    python -m benchmarks.night [--models NAME ...] [--macs 16 24 64] [--workloads NAME ...]

The memory plan, tuning, scheduler and KV layout are the engine's own. The clock and the allocator
are simulated. Weights, pages, recurrent state, a layer's activations, logits and the sampler's
temporaries are allocated; attention's temporaries are not.
"""

import argparse
from itertools import product

from benchmarks import harness
from tests.engine.night.machine import fits, simulate
from tests.engine.night.shapes import MACS, MODELS, WORKLOADS

parser = argparse.ArgumentParser(
    description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
)
parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
parser.add_argument("--macs", nargs="+", type=int, default=MACS, choices=MACS)
parser.add_argument("--workloads", nargs="+", default=WORKLOADS, choices=WORKLOADS)
parser.add_argument("--batches", nargs="+", type=int, default=[64, 0], help="0 is automatic")
parser.add_argument("--tiles", nargs="+", type=int, default=[32, 64], choices=[32, 64])
options = parser.parse_args()
for model, mac, workload, batch, tile in product(*vars(options).values()):
    if fits(model, mac):
        figures = simulate(model, mac, workload, batch or None, tile)
        harness.report(
            model=model, mac=mac, workload=workload, auto=not batch, tile=tile, **figures
        )
