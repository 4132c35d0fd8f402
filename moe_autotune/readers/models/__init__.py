"""Models, from their configs."""
