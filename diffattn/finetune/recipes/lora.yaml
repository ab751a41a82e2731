# LoRA on both groups and the MLP; λ and gain in full.
trains: lora
lr: 2.0e-4
