"""Your own TRL run on a converted model: python examples/trl_sft.py CONVERTED OUT"""

import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import diffattn

converted, out = sys.argv[1:]
rows = [{"prompt": f"{n} plus one is", "completion": f" {n + 1}"} for n in range(64)]
on_gpu = torch.cuda.is_available()
trainer = SFTTrainer(
    model=converted,
    args=SFTConfig(f"{out}/checkpoints", max_steps=8, learning_rate=2e-4, bf16=on_gpu, use_cpu=not on_gpu),
    train_dataset=Dataset.from_list(rows),
    # `all-linear` reaches both groups. Without `diff_mix`, λ and gain would stay at their starting values.
    peft_config=LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", modules_to_save=["diff_mix"]),
    callbacks=[diffattn.EqualSteps()],
)
trainer.train()
trainer.model.merge_and_unload().save_pretrained(out)
trainer.processing_class.save_pretrained(out)
print(f"Wrote {out}")
