"""Tiny random models, with no zeros or ones among their weights."""

import json
import shutil
from functools import cache
from itertools import cycle

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

import diffattn
from diffattn.core.families import auto_class
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn_settings.recipe import DEFAULT_PROMPT
from tests.support.configs import FIRST, VOCABULARY, settings

ALL = [(family, variant) for family in FIRST for variant in VARIANTS]
SOME = list(zip(FIRST, cycle(VARIANTS)))  # each family once, and each variant
CHATML = (
    "{{ bos_token }}{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@cache
def _vocabulary():
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY - 8,
        special_tokens=["<s>", "<|im_start|>", "<|im_end|>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(
        [DEFAULT_PROMPT, "user\nassistant\nsystem 12345 12345 was born in works as a"] * 3, trainer
    )
    return backend.to_str()


def tokenizer(template=CHATML):
    """With one token for padding and for the end of a turn, and a BOS that the template writes too."""
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(_vocabulary()),
        chat_template=template,
        **{"bos_token": "<s>", "eos_token": "<|im_end|>", "pad_token": "<|im_end|>", "add_bos_token": True},
    )


def random_model(family, **changes):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **settings(family, **changes))
    model = auto_class(config).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * (parameter.shape[-1] ** -0.5 if parameter.ndim > 1 else 0.2)
    return model.eval()


def save(model, folder, **options):
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return folder


def with_untrained_end(folder, family="llama", **changes):
    """Like many base models, it has rows of zeros for the token that ends a turn."""
    model = random_model(family, pad_token_id=None, **changes)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[tokenizer().eos_token_id] = 0
    return save(model, folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    """`change` gets the dict of tensors, and alters it in place."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})


def perturb(folder, blend=0.4):
    """Move every new tensor, since a fresh conversion hides a broken second map."""
    generator = torch.Generator().manual_seed(1)

    def change(tensors):
        for name, tensor in sorted(tensors.items()):
            if name.endswith("norm_blend"):
                tensor.fill_(blend)
            elif ".twin." in name or ".diff_mix." in name:
                scale = 0.2 if tensor.ndim == 1 and "lambda_shift" not in name else 0.06
                tensor += (torch.randn(tensor.shape, generator=generator) * scale).to(tensor.dtype)

    edit_weights(folder, change)
    return folder


class Zoo:
    """Folders that are built once and shared, so tests must not change them."""

    def __init__(self, root):
        self.root = root

    def _folder(self, name, build):
        if not (self.root / name).exists():
            build(self.root / name)
        return self.root / name

    def source(self, family):
        return self._folder(family, lambda folder: save(random_model(family), folder))

    def shallow(self):
        """The usual Llama with one layer, for tests in which each layer is costly."""
        return self._folder("shallow", lambda folder: save(random_model("llama", num_hidden_layers=1), folder))

    def smallest(self):
        """For tests that run a command many times."""
        shape = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "max_position_embeddings": 1024}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 8}
        return self._folder("smallest", lambda folder: save(random_model("llama", **shape, **heads), folder))

    def smallest_converted(self, variant="split"):
        return self._folder(
            f"smallest-{variant}",
            lambda folder: perturb(diffattn.convert(self.smallest(), folder, variant=variant).output, blend=0),
        )

    def converted(self, family="llama", variant="split"):
        return self._folder(
            f"{family}-{variant}",
            lambda folder: diffattn.convert(self.source(family), folder, variant=variant, verify=False),
        )

    def perturbed(self, family="llama", variant="split"):
        return self._folder(
            f"{family}-{variant}-perturbed",
            lambda folder: perturb(shutil.copytree(self.converted(family, variant), folder)),
        )


def load(folder, backend=None, dtype=torch.float32, **options):
    """By default with the eager backend where `sdpa` would ignore a soft cap, as it does in older Transformers."""
    config = json.loads((folder / "config.json").read_text())
    backend = backend or ("eager" if config.get("attn_logit_softcapping") else None)
    auto = AutoModelForImageTextToText if "text_config" in config else AutoModelForCausalLM
    return auto.from_pretrained(folder, attn_implementation=backend, dtype=dtype, **options)


def token_ids(rows=2, length=14, seed=2):
    return torch.randint(4, VOCABULARY - 8, (rows, length), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def logits(model, ids=None, **options):
    return model(token_ids().to(model.device) if ids is None else ids, **options).logits
