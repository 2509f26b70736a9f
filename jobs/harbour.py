"""The tools of harbour.yaml: the timetable and fares of an invented ferry line."""

from typing import Literal

Island = Literal["Skerry", "Holm", "Varra"]

SAILINGS = {"Skerry": ["07:40", "12:15", "17:30"], "Holm": ["09:05", "15:50"], "Varra": ["11:20"]}
POUNDS = {"Skerry": 6, "Holm": 11, "Varra": 19}
SEATS = 12


def departures(island: Island) -> dict[str, object]:
    """Get the times at which today's ferries leave for an island.

    Args:
        island: The island to sail to.
    """
    return {"island": island, "departures": SAILINGS[island]}


def fare(island: Island, passengers: int) -> dict[str, object]:
    """Get the total price of ferry tickets to an island.

    Args:
        island: The island to sail to.
        passengers: How many people are travelling.
    """
    if passengers > SEATS:
        raise ValueError(f"No price: the ferry seats only {SEATS} passengers.")
    return {"island": island, "total_price": f"{POUNDS[island] * passengers} pounds"}
