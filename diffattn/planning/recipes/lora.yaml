# LoRA on both groups and the MLP; λ and gain in full. The rate goes by the size of the weights.
trains: lora
