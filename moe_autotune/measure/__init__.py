"""Inside a worker: the arena, and the instruments that check and time a tactic."""
