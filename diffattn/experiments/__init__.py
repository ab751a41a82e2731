"""The commands that train several models and compare them: `retrofit` and `pretrain`."""
