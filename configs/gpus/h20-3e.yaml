name: NVIDIA H20-3e
aliases: [H20 141GB]
arch: 90
sm_count: 78
memory: 139.80GiB  # nominal: that of the H200, which has the same 141 GB
