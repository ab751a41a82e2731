"""Runs a model in vLLM, and compares what it writes with Transformers."""

import os
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from multiprocessing import get_context

import torch

from benchmarks.serving import VLLM_ENVIRONMENT
from tests.support.tiny import logits, token_ids

BLOCK = 32
NEW_TOKENS = 6
# vLLM's heads are at least 32 wide. The window is shorter than a block.
SHAPE = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}


def prompts():
    """Uneven, and with a start in common that is longer than two blocks."""
    start, ends = token_ids(1, 2 * BLOCK + 6)[0].tolist(), token_ids(3, 40, seed=3).tolist()
    return [start + ends[0][:3], start + ends[1], ends[2][:9], start + ends[2][:21]]


def _serve(folder, requests, adapters, options):
    from vllm import LLM, SamplingParams
    from vllm.lora.request import LoRARequest

    usual = {"dtype": "float32", "enforce_eager": True, "max_model_len": 128, "block_size": BLOCK}
    usual |= {"enable_prefix_caching": True, "enable_chunked_prefill": True, "max_num_batched_tokens": 48}
    usual |= {"max_num_seqs": 4, "num_gpu_blocks_override": 64, "generation_config": "vllm"}
    llm = LLM(str(folder), gpu_memory_utilization=0.2, **usual | options)
    greedy = SamplingParams(temperature=0, max_tokens=NEW_TOKENS, logprobs=5, ignore_eos=True)
    numbers = {path: number for number, path in enumerate(dict.fromkeys(adapters or ()), 1)}
    loras = adapters and [path and LoRARequest(str(numbers[path]), numbers[path], str(path)) for path in adapters]
    found = [reply for _ in range(2) for reply in llm.generate(requests, greedy, lora_request=loras, use_tqdm=False)]
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
    width = sum(a.num_kv_heads * (a.head_size + a.head_size_v) for a in layers if hasattr(a, "num_kv_heads"))
    llm.llm_engine.engine_core.shutdown()
    return found, width


def served(folder, requests=None, adapters=None, **options):
    """The replies, and the numbers in the cache for each token. `adapters` has a folder, or `None`, for each request.

    A step takes fewer tokens than a prompt has, so prompts are read in chunks. All are asked twice, and the second time
    their starts come from the cache. vLLM gets a process of its own, because it changes Transformers' classes.
    """
    os.environ.update(VLLM_ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"})
    for module in ("diffattn.serving.vllm_models", "vllm.entrypoints.llm", "vllm.v1.worker.cpu_worker"):
        import_module(module)  # once, and not in each process
    requests = requests or [{"prompt_token_ids": prompt} for prompt in prompts()]
    with ProcessPoolExecutor(1, get_context("spawn" if torch.cuda.is_available() else "fork")) as pool:
        return pool.submit(_serve, folder, requests, adapters, options).result()


def distance(found, model, **inputs):
    """The largest gap in log-probability. A token that is not Transformers' greedy one counts as a gap of 1."""
    gaps = []
    for reply in found:
        (written,) = reply.outputs
        ids = torch.tensor([[*reply.prompt_token_ids, *written.token_ids[:-1]]])
        expected = logits(model, ids, use_cache=False, **inputs)[0, -NEW_TOKENS:].float().log_softmax(-1)
        gaps.append(float(expected.argmax(-1).tolist() != list(written.token_ids)))
        for row, top in zip(expected, written.logprobs, strict=True):
            gaps += [abs(row[token].item() - entry.logprob) for token, entry in top.items()]
    return torch.tensor(gaps).max().item()
