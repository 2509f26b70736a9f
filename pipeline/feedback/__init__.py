"""What the user is told: errors, summaries, and quantities in words."""
