name: NVIDIA A10
arch: 86
sm_count: 72
memory: 22.06GiB  # the total capacity that PyTorch reports, with ECC on
