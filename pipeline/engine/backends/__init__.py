"""The code that differs between devices."""
