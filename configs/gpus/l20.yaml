name: NVIDIA L20
arch: 89
sm_count: 92
memory: 44.39GiB  # nominal: that of the L40S, which has the same 48 GB
