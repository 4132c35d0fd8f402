name: NVIDIA A100-SXM4-80GB
arch: 80
sm_count: 108
memory: 79.25GiB  # the total capacity that PyTorch reports
