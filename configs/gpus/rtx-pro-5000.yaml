name: NVIDIA RTX PRO 5000 72GB Blackwell
arch: 120
sm_count: 110
memory: 71.12GiB  # the total capacity that PyTorch reports; a card of the same name has 48 GB
