"""Batches change no reply and no score. The reference is the model's own `generate` and `forward`, a row at a time."""

import random
from itertools import count
from unittest import mock

import pytest
import torch
from transformers import GenerationConfig

from diffattn.data.encoding import Encoder
from diffattn.errors import OutOfMemory
from diffattn.inference import batches
from diffattn.inference.decoding import Prompted, replies
from diffattn.inference.likelihoods import Continued
from diffattn.inference.replies import Request
from diffattn.inference.sharing import Sharing
from diffattn.inference.subject import Subject
from diffattn.modeling_diff.diff_families import FAMILIES
from diffattn.weights.opening import open_model
from tests.support import tiny

KINDS = ("llama", "gemma2", "gpt2", "phi3", "deepseek_v3", "qwen3_next")
EVERY = [
    name if name in KINDS else pytest.param(name, marks=[pytest.mark.sweep, pytest.mark.families]) for name in FAMILIES
]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def subject_of(folder, batch_size=None):
    return Subject.load(open_model(folder), torch.float32, False, batch_size)


def prompts(shared=12, rows=7):
    rng = random.Random(0)
    start = rng.choices(range(10, 90), k=shared)
    return [start + rng.choices(range(10, 90), k=rng.choice([2, 3, 9, 30])) for _ in range(rows)]


def losses_alone(model, prompt, option):
    logits = model(torch.tensor([prompt + option]), use_cache=False).logits[0, len(prompt) - 1 : -1]
    return torch.nn.functional.cross_entropy(logits, torch.tensor(option), reduction="none")


def check(folder, asked):
    subject, model = subject_of(folder), tiny.load(folder)
    rooms = [(3, 8, 8, 5)[n % 4] for n in range(len(asked))]
    subject.model.generation_config = model.generation_config = GenerationConfig(pad_token_id=0)
    rows = {n: Prompted(prompt, rooms[n], lambda ids: ids[-1] % 7 == 0) for n, prompt in enumerate(asked)}
    found = {n: ids for batch in replies(subject.batches, rows) for n, ids in batch.items()}
    for n, prompt in enumerate(asked):
        ids = torch.tensor([prompt])
        alone = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=rooms[n])[
            0, len(prompt) :
        ].tolist()
        assert found[n] == alone[: next((at + 1 for at, token in enumerate(alone) if token % 7 == 0), None)]

    options = [[[11], [12, 13, 14], [15, 16]][: 1 + n % 3] for n in range(len(asked))]
    scored = subject.continued(list(map(Continued, asked, options)))
    for prompt, own, theirs in zip(asked, options, scored, strict=True):
        for option, one in zip(own, theirs, strict=True):
            torch.testing.assert_close(one.losses, losses_alone(model, prompt, option), atol=2e-4, rtol=1e-4)
    return torch.cat([own[0].losses for own in scored])


@pytest.mark.parametrize("family", EVERY)
def test_replies_and_losses_are_those_of_each_row_alone(zoo, family):
    changed = zoo.perturbed(family, "split" if FAMILIES[family].splits_keys else "shared")
    plain, perturbed = (check(folder, prompts()) for folder in (zoo.source(family), changed))
    assert (plain - perturbed).abs().max() > 1e-3


def test_prompts_that_share_nothing_and_one_of_a_single_token(zoo):
    check(zoo.perturbed(), [*prompts(shared=0), [17]])


def test_a_long_row_does_not_rescale_the_positions_of_a_short_one(zoo, out):
    model = tiny.load(zoo.source("phi3"))
    model.config.head_dim = model.config.hidden_size // model.config.num_attention_heads
    model = type(model)(model.config)
    half = model.model.rotary_emb.inv_freq.numel()
    for parameter in model.parameters():
        parameter.normal_(std=0.3)
    factors = {"rope_type": "longrope", "short_factor": [1.0] * half, "long_factor": [9.0] * half}
    model.config.original_max_position_embeddings = 32
    model.config.rope_parameters |= factors | {"original_max_position_embeddings": 32}
    model.save_pretrained(out), tiny.tokenizer().save_pretrained(out)
    assert subject_of(out).batches.longest_together == 32
    check(out, prompts())


def passes_of(subject):
    shapes = []
    subject.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(tuple(ids[0].shape)))
    return shapes


def test_a_shared_start_is_read_once_and_complete_rows_are_dropped(zoo):
    subject, asked = subject_of(zoo.source("llama")), prompts(shared=100, rows=8)
    shapes = passes_of(subject)
    subject.sharing.map(
        [Prompted(row, 1 + 4 * (n == 0), lambda _: False) for n, row in enumerate(asked)],
        lambda own: replies(subject.batches, own),
    )
    assert shapes[0] == (1, 100) and shapes[-5:] == [(8, 1), *[(1, 1)] * 4]
    assert sum(rows * width for rows, width in shapes) < 300


def test_a_reply_does_not_depend_on_the_limits_of_other_rows(zoo):
    subject, asked = subject_of(zoo.perturbed()), prompts()
    requests = [Request(prompt, (2, 30)[n % 2], lines=(1, None)[n % 3 == 0]) for n, prompt in enumerate(asked)]
    together = subject.complete(requests)
    assert together == [subject.complete([request])[0] for request in requests]
    assert together == subject_of(zoo.perturbed(), 2).complete(requests) and len(set(together)) > 2


def test_the_free_memory_sizes_the_batch_and_a_lack_of_it_halves_that(zoo, monkeypatch):
    rows = [[10 + n] * 20 for n in range(16)]
    expected = subject_of(zoo.perturbed()).score(rows)

    def run(free, most):
        monkeypatch.setattr(batches, "free_bytes", lambda model: free)
        subject = subject_of(zoo.perturbed())
        subject.model.register_forward_pre_hook(lambda _, ids: torch.empty(1 << 50) if len(ids[0]) > most else None)
        shapes = passes_of(subject)
        for ours, theirs in zip(subject.score(rows), expected, strict=True):
            torch.testing.assert_close(ours.losses, theirs.losses)
        return max(shapes)[0]

    assert (run(1e12, 99), run(1, 99), run(1e12, 5)) == (16, 1, 4)
    with pytest.raises(OutOfMemory, match="even with one sequence"):
        run(1e12, 0)


def test_the_examples_are_divided_among_the_ranks():
    def on(index):
        ranks = mock.Mock(count=3, index=index, first=lambda work: work(), each=lambda work: [every, work()])
        Sharing(ranks).map(range(7), lambda own: seen.append(list(own)) or [own])

    seen, every = [], dict.fromkeys(range(7))
    list(map(on, range(3)))
    assert seen == [[0, 3, 6], [1, 4], [2, 5]]


def test_an_interrupted_task_goes_on_after_its_finished_batches(zoo, tmp_path):
    rows = [[10 + n] * 20 for n in range(10)]
    model, passes = tiny.load(zoo.perturbed()), count()

    def score():
        return Subject(model, Encoder(tiny.tokenizer()), 2, Sharing(journal=tmp_path)).score(rows)

    with model.register_forward_pre_hook(lambda *_: 1 / (3 - next(passes)) and None), pytest.raises(ZeroDivisionError):
        score()
    with (tmp_path / "1-0.jsonl").open("a") as journal:
        journal.write("\n[[7, [[[0.")
    shapes = passes_of(Subject(model, None))
    found = score()
    assert len(shapes) == 2
    for ours, row in zip(found, rows, strict=True):
        torch.testing.assert_close(ours.losses, losses_alone(model, row[:1], row[1:]))
