"""Times whole commands as a user starts them, each in turns with its plainest peer.

    python -m benchmarks.corners [NAME ...]

It prints a Markdown table. A name may have wildcards, as in 'read-*'. To time another command,
step, reader or output, add a line to `table.py`.
"""

import argparse
import statistics
import sys
from fnmatch import fnmatchcase

from benchmarks.corners.programs import seconds
from benchmarks.corners.table import CORNERS, FOUR_ROWS, Corner, uncovered

COLUMNS = ["Name", "Times", "Peer", "Small", "Large input", "Large"]


def compared(corner: Corner, size: int, options: argparse.Namespace) -> str:
    """A cell with both medians and their ratio."""
    ours = []
    peers = []
    for _ in range(options.rounds):
        ours.append(seconds(corner.ours, size, options.cpu))
        peers.append(seconds(corner.peer, size, options.cpu))
    own = statistics.median(ours)
    peer = statistics.median(peers)
    return f"{own:.2f} / {peer:.2f} s = {own / peer:.1f}x"


def cells(name: str, options: argparse.Namespace) -> list[str]:
    corner = CORNERS[name]
    small, large, unit = corner.sizes
    row = [f"`{name}`", corner.ours.label, corner.peer.label]
    row.append(compared(corner, small, options) if small and options.size != "large" else "")
    if large and options.size != "small":
        return [*row, f"{large:,} {unit}", compared(corner, large, options)]
    return [*row, "", ""]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CORNERS))
    parser.add_argument("--rounds", type=int, default=1, help="whose medians are reported")
    parser.add_argument("--size", choices=["small", "large"], help="time only this input")
    parser.add_argument(
        "--cpu", action="store_true", help="count the CPU time of all processes, for a busy machine"
    )
    options = parser.parse_args()
    if missing := uncovered():
        sys.exit(f"table.py needs a corner named {', '.join(missing)}")
    chosen = []
    for pattern in options.names or ["*"]:
        matches = [name for name in CORNERS if fnmatchcase(name, pattern)]
        if not matches:
            parser.error(f"there is no corner named {pattern}")
        chosen += matches
    if any(CORNERS[name].ours.has_real_engine for name in chosen):
        seconds(FOUR_ROWS, 4, options.cpu)  # a first run downloads, measures and compiles
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for name in chosen:
        print("|", " | ".join(cells(name, options)), "|", flush=True)


if __name__ == "__main__":
    main()
