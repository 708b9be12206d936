"""Submitting jobs, awaiting them and steering them: from a loop, a task or any thread."""
