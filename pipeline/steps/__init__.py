"""What happens to a row between the input and the output. Begin with `flow.py`."""
