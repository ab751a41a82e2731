"""Train the paper's attention from random weights, here on counting: python examples/from_scratch.py OUT"""

import sys

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainingArguments, set_seed

import diffattn  # noqa: F401 (registers the model classes)

set_seed(0)
config = AutoConfig.for_model(
    "diffattn_llama",
    diff_variant="paper",  # from a config, the two groups start independent and the norm is fully on
    vocab_size=64,
    hidden_size=48,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=3,
)
model = AutoModelForCausalLM.from_config(config)
counts = [(torch.arange(16) + start) % 64 for start in range(64)]
arguments = TrainingArguments(sys.argv[1], max_steps=80, learning_rate=5e-3, save_strategy="no", disable_tqdm=True)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": ids, "labels": ids} for ids in counts])
trainer.train()
trainer.save_model()
print(model.generate(torch.tensor([[10, 11]], device=model.device), max_new_tokens=4)[0].tolist())
