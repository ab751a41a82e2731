"""The tokenizer, the templates and the licence come along, and nothing private does."""

import json

import pytest
from huggingface_hub import ModelCard
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

import diffattn
from diffattn.weights import side_files
from tests.support import tiny
from tests.support.configs import FIRST
from tests.support.processes import listing
from tests.support.tiny import edit_json

TEXTS = ["  two  spaces ", "12345 3.14", "東京は晴れ", "def f(x):\n\treturn x", "Cafe\u0301"]


def ids(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": TEXTS[1]}], return_dict=False)
    return type(tokenizer), chat, [tokenizer(text).input_ids for text in TEXTS]


@pytest.mark.parametrize("family", FIRST)
def test_source_and_output_give_equal_ids(zoo, family):
    assert ids(zoo.converted(family)) == ids(zoo.source(family))


def test_without_the_pinned_class_the_ids_would_differ(zoo, out, monkeypatch):
    monkeypatch.setattr(side_files, "_pin_tokenizer_class", lambda *args: None)
    with pytest.raises(diffattn.VerificationError, match="tokenizer"):
        diffattn.convert(zoo.source("qwen2"), out)


@pytest.mark.slow
def test_side_files_survive_convert_finetune_and_export(source, tmp_path):
    (source / "LICENSE.txt").write_bytes(b"Terms\r\n")
    (source / "USE_POLICY.md").write_text("Policy")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("{{ messages }}")
    (source / "README.md").write_text("---\nlicense: other\nlicense_name: odd-licence\n---\nClaims about the source.")
    # This loads, but Transformers refuses to save it.
    edit_json(source / "generation_config.json", do_sample=False, temperature=0.3, top_p=0.5)
    expected = {
        n: content
        for n, content in listing(source).items()
        if n not in ("config.json", "model.safetensors", "README.md")
    }

    converted = diffattn.convert(source, tmp_path / "converted").output
    tuned = diffattn.finetune(
        converted, tmp_path / "tuned", recipe="full", max_steps=2, save_every=1, held_out_examples=2
    ).output
    exported = diffattn.export(tuned, tmp_path / "exported", to="stock").output
    for folder in (converted, tuned, exported):
        assert expected.items() <= listing(folder).items()
        card = ModelCard.load(folder / "README.md")
        assert (card.data.license, card.data.license_name, card.data.base_model) == ("other", "odd-licence", None)
        assert "Claims" not in card.text
        with_paths = [name for name, content in listing(folder).items() if str(tmp_path).encode() in content]
        assert all(name.startswith("checkpoints/") for name in with_paths)  # these name their base, and stay local
    steps = json.loads((exported / "diffattn.json").read_text())["steps"]
    assert [step["command"] for step in steps] == ["convert", "finetune", "export"]


def test_only_real_licences_are_copied(source, out, caplog):
    licences = ["LICENSE", "LICENCE.md", "MODEL_LICENSE", "LICENSE-APACHE-2.0.txt", "NOTICE", "USE_POLICY.md"]
    licences += ["COPYING.LESSER", "Tongyi Qianwen LICENSE AGREEMENT", "LICENSE-Llama3.1", "THIRD_PARTY_NOTICES.txt"]
    private = ["driver_licenses.csv", "driver_license.pdf", "licensed_customers.jsonl", "license_keys.txt"]
    private += ["license.json", "notice.csv", "copying_log.txt", "policy.pdf", "license_48213.pdf", "license_张伟.pdf"]
    for name in licences + private:
        (source / name).write_text("text")
    diffattn.convert(source, out, verify=False)
    assert {path.name for path in out.iterdir()} & {*licences, *private} == set(licences)
    assert "license_48213.pdf is not copied" in caplog.text and "driver_licenses.csv" not in caplog.text


def test_a_converted_adapter_keeps_its_bases_vocabulary_for_other_tools(source, tmp_path, out):
    (source / "vocab.txt").write_text("as the base has it")
    model = get_peft_model(tiny.load(source), LoraConfig(target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "adapter"), tiny.tokenizer().save_pretrained(tmp_path / "adapter")
    diffattn.convert(tmp_path / "adapter", out)
    assert (out / "vocab.txt").read_text() == "as the base has it"
