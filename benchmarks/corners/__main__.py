"""Times whole commands as a user starts them, each in turns with its plainest peer.

    python -m benchmarks.corners [NAME ...]

It prints a Markdown table. A name may have wildcards, as in 'read-*'. To time another command,
step, reader or output, add a line to `table.py`.
"""

import argparse
import statistics
import sys
from fnmatch import fnmatchcase

from benchmarks.corners.programs import Round
from benchmarks.corners.table import CORNERS, FOUR_ROWS, Corner, uncovered

COLUMNS = ["Name", "Times", "Peer", "Small: ours / peer", "Large input", "Large: ours / peer"]


def compared(corner: Corner, size: int, rounds: list[Round]) -> str:
    """A cell with both medians and their ratio."""
    ours = []
    peers = []
    for each in rounds:
        ours.append(each.seconds(corner.ours, size))
        peers.append(each.seconds(corner.peer, size))
    own = statistics.median(ours)
    peer = statistics.median(peers)
    return f"{own:.2f} / {peer:.2f} s = {own / peer:.1f}x"


def cells(name: str, only_size: str | None, rounds: list[Round]) -> list[str]:
    corner = CORNERS[name]
    small, large, unit = corner.sizes
    row = [f"`{name}`", corner.ours.label, corner.peer.label]
    row.append(compared(corner, small, rounds) if small and only_size != "large" else "")
    if large and only_size != "small":
        return [*row, f"{large:,} {unit}", compared(corner, large, rounds)]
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
        Round(options.cpu).seconds(FOUR_ROWS, 4)  # a first run downloads, measures and compiles
    rounds = [Round(options.cpu) for _ in range(options.rounds)]
    print("|", " | ".join(COLUMNS), "|\n" + "|---" * len(COLUMNS) + "|", flush=True)
    for name in chosen:
        print("|", " | ".join(cells(name, options.size, rounds)), "|", flush=True)


if __name__ == "__main__":
    main()
