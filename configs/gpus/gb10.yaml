name: NVIDIA GB10
aliases: [DGX Spark, DGX Spark GB10]
arch: 121
sm_count: 48
memory: 121.69GiB  # the total capacity that PyTorch reports
host_memory: 9.09GiB  # a published log has 112.6 GiB free as vLLM starts
