name: NVIDIA H200
arch: 90
sm_count: 132
memory: 139.80GiB  # the total capacity that PyTorch reports
