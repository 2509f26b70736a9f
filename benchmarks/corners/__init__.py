"""Every command, step, reader and output, timed beside its plainest peer."""
