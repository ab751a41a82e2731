"""Perplexity of a fine-tuned model before and after `export --to stock`.

    python benchmarks/export_perplexity.py MODEL SCRATCH --text wikitext2-test.txt --llama-cpp REPOSITORY

With --llama-cpp, its programs must be on PATH. All rows score the same tokens, in llama.cpp's way: the second half of
each chunk.
"""

import argparse
import math
import re
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import diffattn

CHUNK = 512


@torch.no_grad()
def in_transformers(folder: Path, dtype: torch.dtype, chunks: torch.Tensor) -> float:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    labels = chunks.masked_fill(torch.arange(CHUNK) <= CHUNK // 2, -100)
    losses = [model(ids[None], labels=row[None]).loss.item() for ids, row in zip(chunks, labels, strict=True)]
    return math.exp(sum(losses) / len(losses))


def in_llama_cpp(folder: Path, kind: str, repository: Path, text: Path, chunks: int) -> float:
    def run(*command: object) -> str:
        result = subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True)
        return result.stdout + result.stderr

    gguf = folder.with_name(f"{kind}.gguf")
    run(sys.executable, repository / "convert_hf_to_gguf.py", folder, "--outtype", kind, "--outfile", gguf)
    printed = run(
        "llama-perplexity",
        "-m",
        gguf,
        "-f",
        text,
        "-c",
        CHUNK,
        "-b",
        CHUNK,
        "--chunks",
        chunks,
        "-t",
        torch.get_num_threads(),
    )
    return float(re.findall(r"Final estimate: PPL = ([\d.]+)", printed)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--llama-cpp", type=Path)
    parser.add_argument("--chunks", type=int, default=12)
    options = parser.parse_args()
    text = options.text.read_text(encoding="utf-8")[: 10 * CHUNK * options.chunks]
    ids = AutoTokenizer.from_pretrained(options.model)(text, return_tensors="pt", verbose=False).input_ids
    chunks = ids[0, : CHUNK * options.chunks].view(-1, CHUNK)

    for name, dtype in (("float32", torch.float32), ("bfloat16", torch.bfloat16)):
        result = diffattn.export(options.model, options.scratch / name, to="stock", dtype=name, overwrite=True)
        before, after = (in_transformers(folder, dtype, chunks) for folder in (options.model, result.output))
        print(
            f"Transformers, {name}: {before:.3f} before, {after:.3f} after; fp32 logits within "
            f"{result.logit_difference:.1e}"
        )
    for kind in ("f32", "bf16", "q8_0") if options.llama_cpp else ():
        found = in_llama_cpp(options.scratch / "float32", kind, options.llama_cpp, options.text, options.chunks)
        print(f"llama.cpp, {kind}: {found:.3f} after")


if __name__ == "__main__":
    main()
