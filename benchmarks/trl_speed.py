"""`diffattn finetune` on a plain model beside TRL's `SFTTrainer`: one pass over the same rows, with the same LoRA.

    python -m benchmarks.trl_speed --data nq-train.jsonl

The rows are the file's passages as plain text, of which every token is supervised, and its questions as prompt and
completion. Both pack the rows. Each time runs from the model's folder to a merged model on disk, without imports.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

import diffattn
import diffattn.finetuning.training
from benchmarks.cost.measuring import interleaved
from diffattn.devices.hardware import Hardware
from diffattn.weights.loading import free_memory
from diffattn.weights.opening import open_model

SEQ_LEN, BATCH_SIZE = 512, 2


def with_diffattn(model: Path, rows: list[Any], scratch: Path) -> None:
    (scratch / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings: dict[str, Any] = {"seq_len": SEQ_LEN, "batch_size": BATCH_SIZE, "gradient_checkpointing": False}
    diffattn.finetune(
        model, scratch / "ours", data=scratch / "rows.jsonl", held_out_examples=0, overwrite=True, **settings
    )
    free_memory()


def with_trl(model: Path, rows: list[Any], scratch: Path) -> None:
    arguments = SFTConfig(
        str(scratch / "trl"),
        model_init_kwargs={"dtype": torch.bfloat16 if Hardware.detect().bf16 else torch.float32},
        **{"max_length": SEQ_LEN, "packing": True, "num_train_epochs": 1, "gradient_checkpointing": False},
        **{"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH_SIZE},
        **{
            "bf16": Hardware.detect().bf16,
            "use_cpu": not torch.cuda.is_available(),
            "disable_tqdm": True,
            "report_to": "none",
        },
    )
    lora = LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    trainer = SFTTrainer(model=str(model), args=arguments, train_dataset=Dataset.from_list(rows), peft_config=lora)
    trainer.train()
    trainer.model.merge_and_unload().save_pretrained(scratch / "trl")
    del trainer
    free_memory()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="JSONL with question, context and answers.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    model = open_model(options.model).location.folder
    with options.data.open(encoding="utf-8") as stream:
        read = [json.loads(next(stream)) for _ in range(options.rows)]
    forms: dict[str, list[Any]] = {
        "text": [{"text": row["context"]} for row in read],
        "completion": [
            {
                "prompt": [{"role": "user", "content": f"{row['context']}\n\n{row['question']}"}],
                "completion": [{"role": "assistant", "content": row["answers"][0]}],
            }
            for row in read
        ],
    }
    device, lines = torch.device("cuda" if torch.cuda.is_available() else "cpu"), []
    for form, rows in forms.items():
        with tempfile.TemporaryDirectory() as scratch:
            runs = {
                "diffattn": partial(with_diffattn, model, rows, Path(scratch)),
                "TRL": partial(with_trl, model, rows, Path(scratch)),
            }
            seconds = interleaved(dict(runs), options.rounds, device)
        for name, times in seconds.items():
            ratios = np.divide(times, seconds["diffattn"])
            spread = f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"
            lines.append(f"{form:12}{name:17}{np.median(times):6.1f} s  {spread}")
    print("Time, and its ratio to diffattn's:", *lines, sep="\n")


if __name__ == "__main__":
    main()
