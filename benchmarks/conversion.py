"""Time and peak memory of `convert` on a synthetic checkpoint, beside a plain copy of it.

    python benchmarks/conversion.py SCRATCH

SCRATCH needs 20 GB. Every measurement runs in a process of its own. Linux only.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path


def make_checkpoint(folder: Path, layers: int, heads: int = 24) -> None:
    """A Llama with the proportions of Llama 3 8B. With 24 heads of its 32, a layer takes 245 MB in bf16."""
    import torch
    from transformers import LlamaConfig

    from diffattn.weights.skeleton import build_skeleton
    from diffattn.weights.tensors import ComputedTensor, Tensors
    from diffattn.weights.writing import write_tensors

    sizes = {"hidden_size": 128 * heads, "intermediate_size": 448 * heads}
    sizes |= {"num_attention_heads": heads, "num_key_value_heads": heads // 4}
    config = LlamaConfig(num_hidden_layers=layers, dtype="bfloat16", **sizes)
    config.save_pretrained(folder)
    noise = (torch.randn(config.vocab_size * config.hidden_size) * 0.02).bfloat16()
    tensors: Tensors = {
        name: ComputedTensor.holding(noise[: p.numel()].view(p.shape) if p.ndim > 1 else torch.ones(p.shape).bfloat16())
        for name, p in build_skeleton(config).named_parameters()
    }
    write_tensors(tensors, folder)


def convert_once(source: Path, output: Path, verify: bool) -> None:
    started = time.perf_counter()
    import diffattn

    imported = time.perf_counter()
    diffattn.convert(source, output, verify=verify)
    seconds = time.perf_counter() - imported
    # Unlike getrusage's figure, this one is not inherited from the parent process.
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps({"start-up": imported - started, "seconds": seconds, "peak": int(peak.split()[1]) * 1024}))


def in_process(*arguments: object) -> dict[str, float]:
    command = [sys.executable, __file__, *map(str, arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout or "{}")


def cleared(output: Path) -> Path:
    shutil.rmtree(output, ignore_errors=True)
    os.sync()
    return output


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--make", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--convert", choices=["plain", "verified"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    source, output = options.scratch / "source", options.scratch / "output"
    if options.make:
        return make_checkpoint(source, options.make)
    if options.convert:
        return convert_once(source, output, options.convert == "verified")

    peaks = {}
    for layers in (4, 40):
        cleared(source)
        in_process(options.scratch, "--make", layers)
        copies, runs = [], []
        for _ in range(options.rounds if layers == 40 else 1):
            cleared(output)
            started = time.perf_counter()
            subprocess.run(["cp", "-r", "--reflink=never", source, output], check=True)
            copies.append(time.perf_counter() - started)
            cleared(output)
            runs.append(in_process(options.scratch, "--convert", "plain"))
        cleared(output)
        verified = in_process(options.scratch, "--convert", "verified")
        peaks[layers] = verified["peak"]
        seconds = statistics.median(run["seconds"] for run in runs)
        print(f"{layers} layers, {sum(path.stat().st_size for path in source.iterdir()) / 1e9:.1f} GB")
        print("  cp -r        ", *(f"{copy:.1f} s" for copy in copies))
        print("  conversion   ", *(f"{run['seconds']:.1f} s" for run in runs))
        print(f"  ratio         {seconds / statistics.median(copies):.2f} (medians)")
        print(f"  start-up      {statistics.median(run['start-up'] for run in runs):.1f} s")
        print(f"  verification  {verified['seconds'] - seconds:.1f} s")
        print(
            f"  peak memory   {max(run['peak'] for run in runs) / 1e9:.2f} GB, {verified['peak'] / 1e9:.2f} GB verified"
        )
    print(f"Verified peak at 40 layers over that at 4: {peaks[40] / peaks[4]:.2f}")
    cleared(source)
    cleared(output)
    return None


if __name__ == "__main__":
    main()
