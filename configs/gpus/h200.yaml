name: NVIDIA H200
aliases: [H200 141GB, H200 SXM]
arch: 90
sm_count: 132
memory: 139.80GiB  # the total capacity that PyTorch reports
