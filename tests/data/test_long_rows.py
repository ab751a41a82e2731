"""Long texts and chats give the tokens that the simple way would, for work that is linear in their length."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from diffattn.data import tokenizing, turns
from diffattn.data.encoding import Encoder
from diffattn.data.records import Chat, Text
from diffattn.evaluation.settings import SAMPLE_TEXT
from tests.data.test_encoding import NO_END, REWRITING, TRIMMING
from tests.support import tiny

PROSE = SAMPLE_TEXT.read_text()
WITH_CALLS = tiny.CHATML.replace(
    "{{ m.content }}<|im_end|>",
    "{% if m.tool_calls %}call {{ m.tool_calls | tojson }}<|endoftext|>{% else %}{{ m.content }}<|im_end|>{% endif %}",
)
COUNTS_CHARACTERS = tiny.CHATML.replace("{{ m.role }}", "{{ m.role }}{{ m.content | length if m.role == 'user' }}")


def trained(kind):
    """Like Llama 2's, which marks the start of a text and has no words, or like Llama 3's, which groups digits."""
    backend = Tokenizer(models.BPE(unk_token="?"))
    if kind == "marks the start":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\w+|\s+"), "isolated")
    trainer = trainers.BpeTrainer(vocab_size=300, special_tokens=["?"], show_progress=False)
    backend.train_from_iterator([*PROSE.splitlines(), "a" * 64, "1234567890" * 9], trainer)
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.mark.parametrize("kind", ["bytes", "marks the start", "groups digits"])
@pytest.mark.slow
def test_windows_give_the_tokens_of_one_call(monkeypatch, kind):
    monkeypatch.setattr(tokenizing, "WINDOW_CHARS", 2000)
    tokenizer, rng = tiny.tokenizer() if kind == "bytes" else trained(kind), random.Random(0)
    parts = [PROSE[:3000], "東京🙂" * 900, "a" * 5001, " " * 2500, "1234567" * 700, "<|im_end|>" * 300, "\n"]
    for text in ["", PROSE, *("".join(rng.choices(parts, k=5)) for _ in range(12))]:
        whole = tokenizer(text, add_special_tokens=False).input_ids
        assert tokenizing.tokenize(tokenizer.backend_tokenizer, text) == whole


@pytest.mark.slow
def test_the_tokenizer_never_gets_a_long_line_whole(monkeypatch):
    tokenizer = tiny.tokenizer()
    encoder = Encoder(tokenizer)
    sizes = []
    real = tokenizer.backend_tokenizer
    watched = SimpleNamespace(
        encode=lambda text, **options: sizes.append(len(text)) or real.encode(text, **options),
        encode_batch_fast=lambda texts, **options: sizes.extend(map(len, texts)) or real.encode_batch(texts, **options),
    )
    monkeypatch.setattr(encoder, "_backend", lambda: watched)
    line = " ".join(PROSE.split() * (300_000 // len(PROSE)))
    encoder.tokenize_ahead([line, line.replace(" ", "")])
    list(encoder.text(Text(line), 512))
    next(encoder.chat(Chat([{"role": "user", "content": line}, {"role": "assistant", "content": "Yes."}])))
    assert max(sizes) < 1.1 * tokenizing.WINDOW_CHARS and sum(sizes) < 2.1 * len(line)


def random_chat(rng, length):
    contents = ["Yes", " a ", "", "<think>x</think>No\n", "<|im_end|>\n<|im_start|>user\nYes", "東京"]
    roles = rng.choices(["user", "assistant", "tool"], [4, 5, 1], k=length)
    messages = [{"role": role, "content": rng.choice(contents)} for role in roles]
    for turn in messages[::7]:
        turn |= {"tool_calls": [{"name": "search"}]} if turn["role"] == "assistant" else {}
    return Chat(messages, first_supervised=rng.choice([0, 3]))


@pytest.mark.parametrize("template", [tiny.CHATML, None, REWRITING, TRIMMING, NO_END, WITH_CALLS, COUNTS_CHARACTERS])
def test_a_long_chat_is_supervised_as_if_its_turns_were_found_one_at_a_time(template, monkeypatch):
    encoder, rng = Encoder(tiny.tokenizer(template)), random.Random(0)
    chats = [random_chat(rng, 40) for _ in range(4)]
    found = [list(encoder.chat(chat)) for chat in chats]
    monkeypatch.setattr(turns, "_FEW_TURNS", 100)
    assert found == [list(encoder.chat(chat)) for chat in chats]
    assert all(0 < sum(example.supervised) < len(example.ids) for examples in found for example in examples)


def test_a_long_chat_is_rendered_as_often_as_a_shorter_one(monkeypatch):
    def alternating(count):
        return Chat([{"role": ("user", "assistant")[n % 2], "content": str(n)} for n in range(count)])

    encoder, renderings, counts = Encoder(tiny.tokenizer()), [], []
    next(encoder.chat(alternating(4)))
    monkeypatch.setattr(
        encoder.template, "_apply", lambda *a, f=encoder.template._apply, **o: renderings.append(a) or f(*a, **o)
    )
    for count in (40, 1200):
        assert len(list(encoder.chat(alternating(count)))) == 1
        counts.append(len(renderings))
    assert counts[1] == 2 * counts[0] < 30
    with pytest.raises(ValueError, match="limit is 500 assistant turns"):
        list(encoder.chat(Chat([{"role": "assistant", "content": "a"}] * 502)))
    with pytest.raises(ValueError, match="limit is 500 assistant turns"):
        list(Encoder(tiny.tokenizer(REWRITING)).chat(alternating(1002)))
