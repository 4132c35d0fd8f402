"""Finding winners: search, finals and the journal."""
