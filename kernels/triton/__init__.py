"""Our Triton MoE. `schedule` and `scratch` load neither torch nor Triton, so that planning can use them."""
