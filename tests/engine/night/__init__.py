"""A simulated Mac, on which the real engine runs a night's work. Start at `machine.py`."""
