"""This machine: its folders and processes, and the models on its disk."""
