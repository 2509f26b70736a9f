"""Proposers of tokens for the step loop to verify. A bad draft costs time, and changes no text."""
