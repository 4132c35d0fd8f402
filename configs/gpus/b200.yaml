name: NVIDIA B200
arch: 100
sm_count: 148
memory: 178.35GiB  # the total capacity that PyTorch reports
