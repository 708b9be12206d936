"""Where jobs are kept. `interface` says what a store does, and `urls` opens one."""
