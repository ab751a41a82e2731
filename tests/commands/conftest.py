import json

import pytest

from tests.support.rows import write_text


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("text") / "book.txt", 5000)


@pytest.fixture(scope="session")
def configs(tmp_path_factory):
    """Two sizes, by name."""
    folder, found = tmp_path_factory.mktemp("configs"), {}
    for name, width in (("small", 16), ("large", 32)):
        shape = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
        found[name] = folder / f"{name}.json"
        found[name].write_text(json.dumps({"model_type": "llama", "initializer_range": 0.1, **shape}))
    return found


@pytest.fixture(scope="session")
def arguments(configs, text):
    def of(output, *flags, config=configs["small"], data=text):
        usual = ["--vocab-size", 300, "--seq-len", 32, "--batch-size", 4, "--tasks", "outliers", "--samples", 1]
        length = [] if "--tokens" in flags else ["--max-steps", 4]
        held_out = ["--set", "held_out_examples=8", "--set", "eval_every=2", "--no-ablation"]
        return ["pretrain", config, output, "--data", data, *usual, *length, *held_out, *flags]

    return of
