"""Writes the files that engines load, and verifies that a server will read them."""
