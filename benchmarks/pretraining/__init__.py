"""The pretraining study of docs/pretraining-study.md, and the speed and memory of `pretrain`."""
