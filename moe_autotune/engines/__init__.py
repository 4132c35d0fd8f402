"""All that we know of each engine. Other code asks its `Engine` record, and imports nothing from its folder."""
