name: NVIDIA H20
aliases: [H20 96GB]
arch: 90
sm_count: 78
memory: 95.00GiB  # the total capacity that PyTorch reports
