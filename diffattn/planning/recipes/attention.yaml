# All attention weights in full.
trains: attention
lr: 5.0e-5
