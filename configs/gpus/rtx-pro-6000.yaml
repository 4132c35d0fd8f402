name: NVIDIA RTX PRO 6000 Blackwell Server Edition
aliases: [PRO 6000, RTX 6000 PRO, RTX PRO 6000 Server]
arch: 120
sm_count: 188
memory: 94.97GiB  # the total capacity that PyTorch reports
