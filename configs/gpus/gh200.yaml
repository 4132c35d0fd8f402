name: NVIDIA GH200 480GB
aliases: [GH200 96GB]
arch: 90
sm_count: 132
memory: 94.50GiB  # the total capacity that PyTorch reports; the 480 GB in its name are the CPU's
