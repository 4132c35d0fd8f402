name: NVIDIA RTX PRO 6000 Blackwell Workstation Edition
arch: 120
sm_count: 188
memory: 94.97GiB  # the total capacity that PyTorch reports
