"""Plans of a server whose log we have: what the log measured replaces what we would guess."""
