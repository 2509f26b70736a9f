"""Rows from files, Hugging Face datasets and grids, and the requests that rows spell out."""

from pipeline.inputs.conversations import Conversation, as_messages, conversation
from pipeline.inputs.sources import Source, open_input, read_table

__all__ = ["Conversation", "Source", "as_messages", "conversation", "open_input", "read_table"]
