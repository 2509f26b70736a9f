"""This machine: its folders, locks and processes, and the models on its disk."""
