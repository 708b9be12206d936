"""What journals and durable jobs both store things with.

values, codec   a value's way to JSON and back; they need the extra `durable`
sqlite_file     the thread that uses an SQLite file
"""
