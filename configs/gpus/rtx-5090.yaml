name: NVIDIA GeForce RTX 5090
aliases: ["5090"]
arch: 120
sm_count: 170
memory: 31.36GiB  # the total capacity that PyTorch reports
