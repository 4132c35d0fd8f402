"""What a whole server needs, under REHEARSE_SERVER=1. No operator computes, so a model of any size costs little."""
