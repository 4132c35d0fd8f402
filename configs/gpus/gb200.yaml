name: NVIDIA GB200
arch: 100
sm_count: 152
memory: 184.31GiB  # the total capacity that PyTorch reports
