name: NVIDIA A100-SXM4-40GB
arch: 80
sm_count: 108
memory: 39.49GiB  # the total capacity that PyTorch reports
