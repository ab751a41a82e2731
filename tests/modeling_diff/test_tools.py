"""A source and its fresh conversion give the same result in each tool, and one whose second map has moved does not."""

import importlib
import json
from functools import partial
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification, AutoTokenizer, StaticCache

import diffattn
from tests.support.processes import run_python
from tests.support.tiny import load, logits, perturb, random_model, save, token_ids
from tests.support.tolerances import assert_differs, assert_same

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

# With a logit scale, a soft cap, and experts.
FAMILIES = [
    "hyperclovax",
    *(pytest.param(name, marks=pytest.mark.sweep) for name in ("granite", "gemma2", "qwen3_moe")),
]
PAIRS = [{"prompt": f"{n} plus one is", "chosen": f" {n + 1}", "rejected": f" not {n}, no"} for n in range(4)]


def assert_contract(zoo, family, result, variant="split"):
    source, converted, perturbed = map(
        result, (zoo.source(family), zoo.converted(family, variant), zoo.perturbed(family, variant))
    )
    assert_same(converted, source, 2e-5)
    assert_differs(perturbed, source, 2e-4)


def trl_result(trainer, out, folder):
    """What it logs at the first step, which comes before any update."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    settings = {"max_steps": 1, "bf16": False, "use_cpu": True, "save_strategy": "no", "report_to": "none"}
    settings |= {"logging_steps": 1, "per_device_train_batch_size": 4, "disable_tqdm": True}
    rows, options, keys = PAIRS, {}, ["loss"]
    torch.manual_seed(0)
    model = load(folder, "eager")
    if trainer == "SFT":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in PAIRS]
    elif trainer == "DPO":  # Its loss begins at log 2 for any model.
        options, keys = {"ref_model": load(folder, "eager")}, ["loss", "logps/chosen", "logps/rejected"]
    elif trainer == "GRPO":
        settings |= {"num_generations": 2, "max_completion_length": 6}
        options = {"reward_funcs": lambda completion_ids, **_: [float(sum(ids)) for ids in completion_ids]}
        keys = ["loss", "entropy", "reward"]
    else:
        model = classifier_of(folder, num_labels=1, attn_implementation="eager")
    arguments = getattr(trl, f"{trainer}Config")(str(out), **settings)
    options |= {
        "train_dataset": datasets.Dataset.from_list(rows),
        "processing_class": AutoTokenizer.from_pretrained(folder),
    }
    running = getattr(trl, f"{trainer}Trainer")(model, args=arguments, **options)
    running.train()
    return torch.tensor([running.state.log_history[0][key] for key in keys])


def classifier_of(folder, **options):
    config = AutoConfig.from_pretrained(folder)
    if type(config) not in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        pytest.skip("Transformers has no classifier of this family")
    model = AutoModelForSequenceClassification.from_pretrained(folder, **options)
    model.score.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    return model


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("trainer", ["SFT", "DPO", "GRPO"])
def test_trls_losses(zoo, out, family, trainer):
    assert_contract(zoo, family, partial(trl_result, trainer, out))


@pytest.mark.parametrize("family", ["llama", *FAMILIES[2:]])
def test_trls_reward_loss(zoo, out, family):
    assert_contract(zoo, family, partial(trl_result, "Reward", out))


def peft_config(method):
    kind = peft.PEFT_TYPE_TO_CONFIG_MAPPING[method]
    wanted = {"num_virtual_tokens": 4, "encoder_hidden_size": 8, "adapter_len": 3, "adapter_layers": 2, "total_step": 9}
    wanted |= {"target_modules": None if method == "ADAPTION_PROMPT" else ["q_proj", "k_proj", "v_proj", "down_proj"]}
    wanted |= {"feedforward_modules": ["down_proj"], "n_frequency": 16, "vector_length": 4, "block_size": 4}
    wanted |= {"group_size": 4, "token_indices": token_ids()[0, :3].tolist(), "r": 4}
    own = {"TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"]}, "SHADOW": {"target_modules": None}}
    wanted |= (own | {"OFT": {"r": 0, "oft_block_size": 4}}).get(method, {})
    return kind(
        task_type="CAUSAL_LM", **{key: value for key, value in wanted.items() if key in kind.__dataclass_fields__}
    )


def peft_logits(model):
    ids, has_tasks = token_ids(), model.peft_type in ("POLY", "MULTITASK_PROMPT_TUNING")
    tasks = {"task_ids": torch.zeros(len(ids), dtype=torch.long)} if has_tasks else {}
    with torch.no_grad():
        return model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids), **tasks).logits


def trained(model):
    generator = torch.Generator().manual_seed(0)
    for parameter in (p for p in model.parameters() if p.requires_grad):
        parameter.data += 0.05 * torch.randn(parameter.shape, generator=generator)
    return model


@pytest.mark.parametrize(
    "family",
    ["llama", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("hyperclovax", "gemma2", "qwen3_moe"))],
)
@pytest.mark.parametrize(
    "method", sorted({kind.value for kind in peft.PEFT_TYPE_TO_CONFIG_MAPPING} - {"ADAPTION_PROMPT", "XLORA"})
)
def test_an_adapter_of_the_source_by_any_method(zoo, out, family, method):
    def loaded_on(folder):
        torch.manual_seed(0)
        return peft_logits(peft.PeftModel.from_pretrained(load(folder), out))

    try:
        model = trained(peft.get_peft_model(load(zoo.source(family)), peft_config(method)))
        model.save_pretrained(out)
        assert_differs(loaded_on(zoo.source(family))[:, -4:], logits(load(zoo.source(family)))[:, -4:], 1e-4)
    except Exception as error:
        pytest.skip(f"the source does not take it with these settings: {error!r:.80}")
    if method not in ("ADAMSS", "FROD", "SHADOW", "TINYLORA", "UNILORA"):
        return assert_contract(zoo, family, loaded_on)
    with pytest.raises(ValueError, match="Run `convert-to-diff` on the adapter"):
        loaded_on(zoo.converted(family))
    model = trained(peft.get_peft_model(load(zoo.converted(family)), peft_config(method)))
    model.save_pretrained(out)
    assert_differs(loaded_on(zoo.converted(family)), logits(load(zoo.converted(family))), 1e-4)


@pytest.mark.parametrize("variant", ["split", "shared", "v2", "paper"])
def test_transformers_own_load_adapter(zoo, out, variant):
    def loaded_on(folder):
        model = load(folder)
        model.load_adapter(str(out))
        return logits(model)

    trained(peft.get_peft_model(load(zoo.source("llama")), peft_config("LORA"))).save_pretrained(out)
    assert_contract(zoo, "llama", loaded_on, variant)


def test_an_adapter_that_cannot_reach_the_twin_is_refused_only_if_it_is_the_sources(zoo, out):
    for name, folder in (("source", zoo.source("phi3")), ("converted", zoo.converted("phi3"))):
        model = trained(peft.get_peft_model(load(folder), peft.LoraConfig(target_modules=["qkv_proj"])))
        model.save_pretrained(out / name)
    assert_same(logits(peft.PeftModel.from_pretrained(load(folder), out / "converted")), logits(model))
    with pytest.raises(ValueError, match="Run `convert-to-diff` on the adapter"):
        peft.PeftModel.from_pretrained(load(folder), out / "source")


def test_adaption_prompts(zoo, out):
    """They take only a Llama whose heads add up to its width."""

    def result(folder):
        torch.manual_seed(0)
        return peft_logits(trained(peft.get_peft_model(load(folder), peft_config("ADAPTION_PROMPT"))))

    source = save(
        random_model("llama", hidden_size=64, num_attention_heads=4, num_key_value_heads=2, head_dim=16), out / "source"
    )
    converted = diffattn.convert(source, out / "converted").output
    assert_differs(result(source), logits(load(source)))
    assert_same(result(converted), result(source))
    assert_differs(result(perturb(converted)), result(source))


def test_a_mixture_of_the_sources_loras(zoo, out):
    def result(folder):
        model = load(folder, use_cache=False)
        torch.manual_seed(0)
        config = peft.XLoraConfig(
            task_type="CAUSAL_LM", hidden_size=model.config.hidden_size, adapters={"0": str(out), "1": str(out)}
        )
        return peft_logits(peft.get_peft_model(model, config))

    trained(peft.get_peft_model(load(zoo.source("llama")), peft_config("LORA"))).save_pretrained(out)
    assert_differs(result(zoo.source("llama")), logits(load(zoo.source("llama"))))
    assert_contract(zoo, "llama", result)


def test_a_prefix_learns(zoo):
    model = peft.get_peft_model(load(zoo.perturbed()), peft_config("PREFIX_TUNING"))
    model(input_ids=token_ids(), attention_mask=torch.ones_like(token_ids()), labels=token_ids()).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters() if parameter.requires_grad)


def test_pefts_guard_of_state_space_layers(zoo):
    for folder in (zoo.source("nemotron_h"), zoo.converted("nemotron_h")):
        with pytest.raises(ValueError, match="incompatible with Mamba"):
            peft.get_peft_model(load(folder), peft.LoraConfig(target_modules=["out_proj"]))


def test_a_cache_that_was_sized_from_the_config(zoo):
    model, ids = load(zoo.perturbed()), token_ids()
    cache, config = StaticCache(model.config, max_cache_len=32), model.config
    cache.early_initialization(len(ids), config.num_key_value_heads, config.head_dim, torch.float32, ids.device)
    logits(model, ids[:, :-1], past_key_values=cache)
    assert_same(logits(model, ids[:, -1:], past_key_values=cache), logits(model, ids)[:, -1:])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_head_on_the_backbones_base_class(zoo, family):
    def values(folder):
        config = AutoConfig.from_pretrained(folder)
        backbone = AutoModel._model_mapping[type(config)]

        class WithValues(backbone.__base__):
            def __init__(self, config):
                super().__init__(config)
                setattr(self, self.base_model_prefix, backbone(config))
                self.post_init()

            def forward(self, ids):
                return getattr(self, self.base_model_prefix)(ids).last_hidden_state[:, -1]

        return WithValues.from_pretrained(folder, config=config)(token_ids()).detach()

    assert_contract(zoo, family, values)


def test_lambda_and_the_gain_go_back_to_fp32_after_trls_cast(zoo):
    pytest.importorskip("bitsandbytes")
    model = load(
        zoo.converted(), quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True), device_map="cpu"
    )
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=["diff_mix"]))
    trainable = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    for parameter in trainable.values():
        parameter.data = parameter.data.bfloat16()
    model.train()
    assert {("diff_mix" in name, p.dtype) for name, p in trainable.items()} == {
        (True, torch.float32),
        (False, torch.bfloat16),
    }


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_server_finds_tool_calls(zoo, family):
    serving = pytest.importorskip("transformers.cli.serving.utils")
    if not hasattr(serving, "parse_assistant_message"):
        pytest.skip("this Transformers parses replies in another way")

    def calls(folder, config):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        reply = tokenizer.encode('<tool_call>\n{"name": "tide", "arguments": {"at": 3}}\n</tool_call>')[1:]
        model = SimpleNamespace(config=config, model_type=config.model_type)  # Later releases take the config alone.
        _, _, found = serving.parse_assistant_message(tokenizer, model, reply, [1], cleaned_content="")
        return [(call.name, json.loads(call.arguments)) for call in found or ()]

    source, converted = zoo.source(family), zoo.converted(family)
    unknown = AutoConfig.from_pretrained(zoo.source("llama"))
    assert calls(source, AutoConfig.from_pretrained(source)) == [("tide", {"at": 3})] != calls(source, unknown)
    assert calls(converted, unknown) == [("tide", {"at": 3})]  # by its tokenizer alone
    assert calls(source, AutoConfig.from_pretrained(converted)) == [("tide", {"at": 3})]  # as one of an earlier release


def test_a_tool_that_is_imported_after_the_model_is_loaded(zoo, tmp_path):
    """Also without the package. A stand-in has Liger's table."""
    (tmp_path / "liger_kernel/transformers").mkdir(parents=True)
    (tmp_path / "liger_kernel/__init__.py").touch()
    (tmp_path / "liger_kernel/transformers/monkey_patch.py").write_text("MODEL_TYPE_TO_APPLY_LIGER_FN = {'llama': 1}")
    code = """
        import sys, transformers
        transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], trust_remote_code=True)
        sys.path.insert(0, ".")
        from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN as table
        assert table == {"llama": 1, "diffattn_llama": 1} and not sys.modules.get("diffattn")
    """
    run_python(code, tmp_path, zoo.converted())


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma2"])
def test_ligers_patches(zoo, tmp_path, family, monkeypatch):
    """Without a GPU, Triton can interpret only RoPE's kernel. Liger changes Transformers, so it gets a process."""
    if not importlib.util.find_spec("liger_kernel"):
        pytest.skip("needs liger-kernel and triton")
    code = """
        import os, sys
        from pathlib import Path
        os.environ["TRITON_INTERPRET"] = "1"
        import diffattn, torch
        from tests.support.tiny import load, logits
        from tests.support.tolerances import assert_differs, assert_same
        from transformers.integrations.liger import apply_liger_kernel

        source, perturbed = models = [load(Path(folder), "eager") for folder in sys.argv[1:]]
        before = list(map(logits, models))
        for model, expected in zip(models, before):
            apply_liger_kernel(model, {"rms_norm": False, "swiglu": False, "geglu": False})
            assert_same(logits(model), expected, 1e-3)
        assert_differs(logits(perturbed), logits(source))
        for model in models:
            apply_liger_kernel(model, {})
        theirs, ours = ({name for name, own in model.named_modules() if "forward" in vars(own)} for model in models)
        assert ours == theirs and len(ours) > 6
    """
    run_python(code, tmp_path, zoo.source(family), zoo.perturbed(family), package=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_lm_evals_likelihoods(zoo, family):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    def likelihoods(folder):
        asked = [Instance("loglikelihood", {}, (row["prompt"], row["rejected"]), 0) for row in PAIRS]
        model = HFLM(str(folder), device="cpu", attn_implementation="eager")
        return torch.tensor([score for score, _ in model.loglikelihood(asked, disable_tqdm=True)])

    assert_contract(zoo, family, likelihoods)


def test_a_change_in_a_library_breaks_only_what_needs_it(zoo, tmp_path):
    code = """
        import sys, types, pydoc
        import peft.tuners.tuners_utils, peft.utils.constants, peft.utils.transformers_weight_conversion as conversion
        del conversion._MODEL_TO_CONVERSION_PATTERN, conversion._convert_peft_config_moe
        del peft.utils.constants.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        del peft.tuners.tuners_utils._check_lora_target_modules_mamba
        import diffattn, diffattn_vllm
        diffattn.DiffLlamaForCausalLM.from_pretrained(sys.argv[1])
        assert len(diffattn.__all__) < 40 and pydoc.render_doc(diffattn).count("\\n") < 2000

        sys.modules["vllm"] = types.ModuleType("vllm")
        diffattn_vllm.register()
    """
    run_python(code, tmp_path, zoo.converted(), package=True)
