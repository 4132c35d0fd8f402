name: NVIDIA H100 80GB HBM3
aliases: [H100 80GB, H100 SXM, H100 SXM5]
arch: 90
sm_count: 132
memory: 79.18GiB  # the total capacity that PyTorch reports
