"""Errors, settings, checks, logging, timers, rates, threads and starting a process."""
