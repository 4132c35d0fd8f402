"""The self-test: what to run first on a new device."""
