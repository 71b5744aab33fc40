"""Following a goal in a terminal, as `run`, `watch` and `demo` do."""
