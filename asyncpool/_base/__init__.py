"""Errors, settings, checks, frozen records and logging. It imports nothing else of ours."""
