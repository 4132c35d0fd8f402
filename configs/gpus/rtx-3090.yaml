name: NVIDIA GeForce RTX 3090
aliases: ["3090"]
arch: 86
sm_count: 82
memory: 23.56GiB  # the total capacity that PyTorch reports
