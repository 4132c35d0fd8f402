"""What runs inside any engine's server."""
