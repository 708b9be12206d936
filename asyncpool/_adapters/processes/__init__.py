"""Runs a pool's jobs on every core.

In the parent, each uses those below it:

    wrapper     in_process
    cores       Processes, and the default set of each loop
    fleet       starts, replaces and stops processes
    placing     which waiting call goes to which process
    spacing     holds waiting calls to their jobs' rates
    member      one process: its state, its calls and its end
    cancelling  cancels that process's async calls
    pulse       tells whether its loop is blocked
    channel     the socket to it
    call        one call

In a child, `serving` reads its `pipe` and has `execution` run the calls, inside the `lifespan`.

Both sides use `wire` for messages, `pickling` (with `by_value`, `main_module` and `shadowed`) for
what those carry, and `errors` and `logs`.
"""
