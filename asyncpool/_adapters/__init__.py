"""Jobs that run outside the event loop."""
