"""What only `pretrain` has to plan: the shapes of its models, and its tokenizer."""
