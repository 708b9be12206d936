"""The journal of a batch that resumes. `_api/journaling.py` ties it to a stream.

identity   what an item is known by
repeats    how often a batch has had it
function   what a function is known by, and whether it has changed
results    a result's way to the file and back
file       the format, the lock and the statements
report     what `asyncpool journal` prints
"""
