"""Which job starts next. Start with `scheduler`.

This code is synchronous. It takes `now` as an argument, imports no asyncio and calls no user code.
"""
