# LoRA on both groups and the MLP; λ and gain in full. The rate goes by the model's width.
trains: lora
