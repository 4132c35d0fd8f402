"""Following a small part of bash exactly, without running it. Anything else makes unknown what it could change."""
