"""Runs a job: input rows through a window of steps, with every answer kept in the store."""
