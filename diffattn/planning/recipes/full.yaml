# Every weight.
trains: full
lr: 2.0e-5
