"""Tokenizing each distinct word once gives the tokens of one call, or is not done."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from diffattn.data import words
from diffattn.data.encoding import Encoder
from diffattn.evaluation.settings import SAMPLE_TEXT

PROSE = SAMPLE_TEXT.read_text()
PARTS = [*PROSE.split()[:60], *"12345 3.14 東京 🙂 e\u0301 \u0301 'll ... -- <|im_end|> <|endoftext|> <x> Ⅷ".split(" ")]
GAPS = [" "] * 9 + ["", "", "  ", "     ", "\n", " \n", "\n ", "\n\n", "\r\n", "\t", " \t "]
GAPS += ["\u00a0", "\u3000 ", "\x1c ", "\x85"]
# As Llama 3 and Qwen cut a text.
MODERN = r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def cutting(pattern):
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), as_bytes])


# By kind: the pre-tokenizer, the normalizer, an added token, and whether words can be tokenized apart.
KINDS = {
    "gpt-2": (pre_tokenizers.ByteLevel(add_prefix_space=False), None, "    ", True),
    "a space in front": (pre_tokenizers.ByteLevel(add_prefix_space=True), None, AddedToken("<x>", lstrip=True), True),
    "modern": (cutting(MODERN), normalizers.NFC(), "<x>", True),
    "tokens of several words": (cutting(r"[\p{L} ]+|[^\p{L} ]+"), None, "<x>", False),
    "an added phrase": (cutting(MODERN), None, "of the", False),
    "takes the next space": (cutting(MODERN), None, AddedToken("<x>", rstrip=True), False),
    "strips": (cutting(MODERN), normalizers.Strip(), "<x>", False),
    "no words": (None, None, "<x>", False),
}


def texts(count):
    rng = random.Random(0)
    mixed = ("".join(rng.choice(PARTS) + rng.choice(GAPS) for _ in range(rng.randint(1, 40))) for _ in range(count))
    return ["", " ", PROSE, *(rng.choice(GAPS) + text for text in mixed)]


def trained(pre_tokenizer, normalizer, added):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer, backend.normalizer, backend.decoder = pre_tokenizer, normalizer, decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<|im_end|>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator(texts(100), trainer)
    backend.add_tokens([added])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


def assert_as_one_call(tokenizer, given):
    encoder, backend = Encoder(tokenizer), tokenizer.backend_tokenizer
    expected = tokenizer(given, add_special_tokens=False).input_ids
    for start in range(0, len(given), 50):
        encoder.tokenize_ahead(given[start : start + 50])
        assert list(map(encoder.tokens, given[start : start + 50])) == expected[start : start + 50]
    cut = [ids[1:-1] for ids in expected]  # which may begin or end inside a character
    assert list(map(encoder.decode, cut)) == backend.decode_batch(cut, skip_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
def test_the_tokens_and_their_text_are_those_of_one_call(kind, monkeypatch):
    *parts, cuts = KINDS[kind]
    tokenizer, given = trained(*parts), texts(300)
    monkeypatch.setattr(words, "_MOST_KNOWN", 500)
    assert words.cuts_at_spaces(tokenizer.backend_tokenizer) == cuts
    assert_as_one_call(tokenizer, given)
    by_words = words.Words().tokenize(tokenizer.backend_tokenizer, given)
    assert ([by_words[text] for text in given] == tokenizer(given, add_special_tokens=False).input_ids) == cuts


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        *(pytest.param(name, marks=pytest.mark.sweep) for name in ("EleutherAI/pythia-70m", "distilbert/distilgpt2")),
    ],
)
def test_real_tokenizers(name):
    tokenizer = AutoTokenizer.from_pretrained(name)
    assert words.cuts_at_spaces(tokenizer.backend_tokenizer)
    assert_as_one_call(tokenizer, texts(1000))


def test_a_word_is_tokenized_once():
    real, asked = trained(*KINDS["modern"][:3]).backend_tokenizer, []
    watched = SimpleNamespace(
        encode_batch_fast=lambda texts, **options: asked.extend(texts) or real.encode_batch(texts, **options)
    )
    known = words.Words()
    known.tokenize(watched, ["one two two", "one three two"])
    known.tokenize(watched, ["one three four"])
    assert sorted(asked) == [" four", " three", " two", "one"]
