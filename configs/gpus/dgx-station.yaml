name: NVIDIA GB300 WS
aliases: [DGX Station GB300]
arch: 103
sm_count: 152  # nominal: that of the GB300 in a rack
memory: 249.64GiB  # nominal: the 256,703 MiB that nvidia-smi reports, less what the driver keeps on a GB300
