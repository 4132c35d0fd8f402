name: NVIDIA B300 SXM6 AC
arch: 103
sm_count: 148
memory: 267.69GiB  # the total capacity that PyTorch reports
