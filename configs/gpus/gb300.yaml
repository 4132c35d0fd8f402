name: NVIDIA GB300
aliases: [GB300 NVL72, GB300 NVL4]
arch: 103
sm_count: 152
memory: 276.50GiB  # the total capacity that PyTorch reports
