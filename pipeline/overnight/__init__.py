"""What a run needs when nobody is watching: a deadline, a waking machine, a schedule."""
