"""The pretraining study of docs/findings.md, and the speed and memory of `pretrain`."""
