name: NVIDIA GeForce RTX 4090
aliases: ["4090"]
arch: 89
sm_count: 128
memory: 23.52GiB  # the total capacity that PyTorch reports
