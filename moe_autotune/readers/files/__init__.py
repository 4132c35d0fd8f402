"""Users' files and our presets, as documents."""
