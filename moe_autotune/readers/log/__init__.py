"""A server's log, however it was collected. `reader.read_log` says what it shows of the last start."""
