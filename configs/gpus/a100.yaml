name: NVIDIA A100-SXM4-80GB
aliases: [A100 80GB, A100 SXM]
arch: 80
sm_count: 108
memory: 79.25GiB  # the total capacity that PyTorch reports
