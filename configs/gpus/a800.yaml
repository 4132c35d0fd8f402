name: NVIDIA A800-SXM4-80GB
aliases: [A800 80GB, A800 SXM]
arch: 80
sm_count: 108
memory: 79.25GiB  # nominal: that of the A100, which has the same 80 GB
