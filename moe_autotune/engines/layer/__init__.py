"""An engine's own MoE layer, router included, built with one of its kernels and run as its server would run it."""
