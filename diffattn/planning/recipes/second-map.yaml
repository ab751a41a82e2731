# Only the tensors that conversion added. Every source tensor stays as it is.
trains: second-map
lr: 1.0e-4
