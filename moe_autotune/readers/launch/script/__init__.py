"""Following a shell script without running it."""
