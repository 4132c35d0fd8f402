name: NVIDIA H100 PCIe
arch: 90
sm_count: 114
memory: 79.18GiB  # the total capacity that PyTorch reports
