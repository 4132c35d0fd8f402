name: NVIDIA L4
arch: 89
sm_count: 58
memory: 22.03GiB  # the total capacity that PyTorch reports
