name: NVIDIA H800
aliases: [H800 80GB, H800 SXM]
arch: 90
sm_count: 132
memory: 79.18GiB  # nominal: that of the H100, which has the same 80 GB
