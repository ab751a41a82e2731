"""vLLM gives Transformers' tokens and log-probabilities for a converted model."""

from importlib.util import find_spec
from itertools import cycle

import pytest
import torch
from transformers import AutoProcessor, AutoTokenizer

import diffattn
from benchmarks.serving import server
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn.modeling_diff.modeling_diff import INSTALLED
from diffattn.serving.vllm_support import SERVED
from tests.support import tiny
from tests.support.processes import run_python
from tests.support.tiny import load
from tests.support.vllm import BLOCK, SHAPE, distance, served

pytestmark = [pytest.mark.engines, pytest.mark.skipif(not find_spec("vllm"), reason="needs vLLM")]

TOLERANCE = 1e-4
OWN_SHAPES = {"gpt2": {"n_embd": 128, "n_head": 4}, "gpt_neox": {"hidden_size": 128, "num_attention_heads": 4}}
PLAIN_CACHE = 3 * 2 * 2 * 32  # layers, keys and values, KV heads, and their size


def converted(folder, family="llama", **options):
    source = tiny.save(tiny.random_model(family, **OWN_SHAPES.get(family, SHAPE)), folder / "source")
    return tiny.perturb(diffattn.convert(source, folder / "model", verify=False, **options).output)


def assert_agrees(replies, folder, tolerance=TOLERANCE, **inputs):
    model = load(folder, "eager")
    assert distance(replies, model, **inputs) < tolerance
    with diffattn.second_map(model, 0):
        assert distance(replies, model, **inputs) > 10 * tolerance


@pytest.mark.parametrize("variant", VARIANTS)
def test_each_variant_with_windows_and_a_soft_cap(tmp_path, variant):
    replies, cache = served(folder := converted(tmp_path, "gemma2", variant=variant))
    assert_agrees(replies, folder)
    assert replies[-1].num_cached_tokens == 2 * BLOCK
    assert cache == PLAIN_CACHE * (2 if VARIANTS[variant].splits_keys else 1)


@pytest.mark.parametrize(("family", "variant"), list(zip(sorted({*SERVED} & {*INSTALLED}), cycle(VARIANTS))))
def test_each_family(tmp_path, family, variant):
    assert_agrees(served(folder := converted(tmp_path, family, variant=variant))[0], folder)


@pytest.mark.parametrize("variant", ["split", "grouped"])
def test_each_request_gets_its_own_adapter_of_finetune(tmp_path, variant):
    base, rows = converted(tmp_path, variant=variant), [{"text": f"Row {n} of a few."} for n in range(40)]
    options = {"data": rows, "max_steps": 4, "seq_len": 32, "lr": 0.01, "lambda_lr": 0.1, "token_rows": []}
    first, second = (diffattn.finetune(base, tmp_path / str(seed), seed=seed, **options).output for seed in (0, 1))
    adapters = [first / "adapter", None, second / "adapter", first / "adapter"]
    # On a CPU, vLLM gives a request without an adapter that of the last slot, for any model. So that stays empty.
    replies, _ = served(base, adapters=adapters, enable_lora=True, max_loras=3)
    for number, folder in enumerate((first, base, second, first)):
        assert_agrees(replies[number::4], folder)
    without_mixes = load(first, "eager")
    without_mixes.load_state_dict({k: t for k, t in load(base).state_dict().items() if "diff_mix" in k}, strict=False)
    assert distance(replies[::4], without_mixes) > 10 * TOLERANCE


def test_a_layer_that_is_not_converted_costs_nothing(tmp_path):
    replies, cache = served(folder := converted(tmp_path, "qwen3", layers=[1]))
    assert_agrees(replies, folder)
    assert cache == PLAIN_CACHE * 4 / 3


@pytest.mark.parametrize("variant", ["split", "v2", "paper", "grouped"])
def test_two_ranks_divide_the_heads_and_their_mixes(tmp_path, variant):
    if torch.cuda.device_count() == 1:
        pytest.skip("needs two devices")
    assert_agrees(served(folder := converted(tmp_path, variant=variant), tensor_parallel_size=2)[0], folder)


def test_compiled_as_it_is_by_default(tmp_path):
    assert_agrees(served(folder := converted(tmp_path), enforce_eager=False, trust_remote_code=True)[0], folder)


def test_a_wrapper_sees_its_image(tmp_path):
    from PIL import Image  # which comes with vLLM
    from transformers import CLIPImageProcessor, LlavaProcessor

    folder, tokenizer = converted(tmp_path, "llava"), tiny.tokenizer()
    tokenizer.add_special_tokens(
        {"extra_special_tokens": [*(f"<{n}>" for n in range(tiny.VOCABULARY - 1 - len(tokenizer))), "<image>"]}
    )
    images = CLIPImageProcessor(size={"shortest_edge": 8}, crop_size=8)
    options = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    LlavaProcessor(images, tokenizer, **options).save_pretrained(folder)
    image, other = (Image.effect_mandelbrot((8, 8), (x, -1, 1, 1), 20).convert("RGB") for x in (-2, 0))
    replies, _ = served(folder, [{"prompt": "<image> Who was born?", "multi_modal_data": {"image": image}}])
    pixels = AutoProcessor.from_pretrained(folder).image_processor([image, other], return_tensors="pt").pixel_values
    assert_agrees(replies, folder, pixel_values=pixels[:1])
    assert distance(replies, load(folder), pixel_values=pixels[1:]) > 10 * TOLERANCE


def test_an_export_and_a_collapse_need_no_plugin(tmp_path, monkeypatch):
    folder = converted(tmp_path)
    exported = diffattn.export(folder, tmp_path / "exported", to="stock").output
    collapsed = diffattn.collapse(folder, tmp_path / "collapsed", all=True, tokens=256, seq_len=64).output
    monkeypatch.setenv("VLLM_PLUGINS", "")
    assert_agrees(served(exported)[0], folder)
    assert distance(served(collapsed)[0], load(collapsed)) < TOLERANCE


def test_a_refusal_comes_at_the_start_and_names_the_way_round(tmp_path):
    with pytest.raises(Exception, match=r"right logits for granite.*diffattn export"):
        served(converted(tmp_path, "granite"))


def test_other_models_do_not_import_diffattn(zoo, tmp_path):
    code = """
        import sys
        from vllm.plugins import load_general_plugins
        from vllm.transformers_utils.config import get_config
        load_general_plugins()
        for folder in sys.argv[1:]:
            print(">", type(get_config(folder, False)).__name__, "diffattn" in sys.modules)
    """
    printed = run_python(code, tmp_path, zoo.source("llama"), zoo.converted(), package=True)
    assert "> LlamaConfig False" in printed and "> DiffAttnLlamaConfig True" in printed


@pytest.mark.hub
def test_a_tuned_model_answers_through_the_server_with_no_flag(tmp_path):
    source = diffattn.convert("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "converted", verify=False).output
    rows = [{"prompt": f"Where is box {n}?", "completion": "On the blue shelf."} for n in range(40)]
    folder = diffattn.finetune(source, tmp_path / "tuned", data=rows, max_steps=8, lr=2e-3, held_out_examples=0).output
    chat = [{"role": "user", "content": "Where is box 77?"}]
    with server("vllm", folder, [], tmp_path / "log") as client:
        reply = client().chat.completions.create(model=str(folder), messages=chat, temperature=0, max_tokens=12)
    inputs = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt"
    )
    written = load(folder).generate(**inputs, max_new_tokens=12, do_sample=False)[0, inputs.input_ids.shape[1] :]
    expected = AutoTokenizer.from_pretrained(folder).decode(written, skip_special_tokens=True)
    assert reply.choices[0].message.content == expected == "On the blue shelf."


@pytest.mark.gpu
@pytest.mark.parametrize(("variant", "factor"), [("split", 1.5), ("shared", 1)])
def test_on_a_gpu_in_16_bits_with_the_smaller_cache(tmp_path, variant, factor):
    replies, cache = served(folder := converted(tmp_path, variant=variant), dtype="float16", enforce_eager=False)
    assert_agrees(replies, folder, tolerance=0.02)
    assert cache == factor * PLAIN_CACHE
