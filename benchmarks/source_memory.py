"""The peak memory of `convert` for an FP8 release and for an adapter, at 4 and at 40 layers.

    python -m benchmarks.source_memory SCRATCH

SCRATCH needs 7 GB. Every conversion is verified, and runs in a process of its own. Linux only.
"""

import argparse
import json
import math
from pathlib import Path

import torch
from peft import LoraConfig

from benchmarks.conversion import cleared, in_process, make_checkpoint
from diffattn.weights.adapters import ADAPTER_PREFIX
from diffattn.weights.opening import open_model
from diffattn.weights.tensors import ComputedTensor, Tensors
from diffattn.weights.writing import write_tensors

HEADS = 12  # 61 MB a layer, in bf16
BLOCK = 128
RANK = 16


def make_fp8(plain: Path, folder: Path) -> None:
    model = open_model(plain)
    tensors = dict(model.tensors)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        grid = [math.ceil(size / BLOCK) for size in tensors[name].shape]
        tensors[f"{name}_scale_inv"] = ComputedTensor.holding(torch.ones(grid))
        tensors[name] = tensors[name].to(torch.float8_e4m3fn)
    write_tensors(tensors, folder)
    settings = {"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]}
    (folder / "config.json").write_text(json.dumps(model.raw_config | {"quantization_config": settings}))


def make_adapter(plain: Path, folder: Path) -> None:
    tensors: Tensors = {}
    modules = {n.removesuffix(".weight"): t.shape for n, t in open_model(plain).tensors.items() if "_proj" in n}
    for name, (outputs, inputs) in modules.items():
        for half, shape in (("A", (RANK, inputs)), ("B", (outputs, RANK))):
            tensors[f"{ADAPTER_PREFIX}{name}.lora_{half}.weight"] = ComputedTensor.holding(torch.randn(shape) / 100)
    write_tensors(tensors, folder)
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")
    LoraConfig(r=RANK, target_modules=list(modules), base_model_name_or_path=str(plain)).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    scratch = parser.parse_args().scratch.resolve()
    plain, source, output = (scratch / name for name in ("plain", "source", "output"))
    peaks: dict[str, list[float]] = {"FP8": [], "adapter": []}
    for layers in (4, 40):
        make_checkpoint(cleared(plain), layers, HEADS)
        for kind, make in (("FP8", make_fp8), ("adapter", make_adapter)):
            cleared(source).mkdir()
            make(plain, source)
            peaks[kind].append(in_process(scratch, "--convert", "verified")["peak"])
            cleared(output)
    for kind, (shallow, deep) in peaks.items():
        print(f"{kind}: {shallow / 1e9:.2f} GB at 4 layers and {deep / 1e9:.2f} GB at 40, or {deep / shallow:.2f}×")
    cleared(plain)
    cleared(source)


if __name__ == "__main__":
    main()
