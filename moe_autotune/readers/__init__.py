"""Users' files and flags, read into the planner's types."""
