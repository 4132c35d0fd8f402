"""All that a first half hour on a GPU can tell. It needs torch, Triton and pytest, and no engine or network."""
