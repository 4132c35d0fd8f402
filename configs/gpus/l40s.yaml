name: NVIDIA L40S
arch: 89
sm_count: 142
memory: 44.39GiB  # the total capacity that PyTorch reports
