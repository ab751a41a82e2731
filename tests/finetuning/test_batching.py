"""The default batch goes by the data, and by nothing else."""

import pytest

import diffattn
from diffattn.devices.hardware import Hardware
from tests.support import tiny
from tests.support.processes import ROOT, cli
from tests.support.runs import assert_same_update, update_distance

UPDATES = ("pack_len", "batch_size", "max_steps")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    source = tiny.random_model("llama", num_hidden_layers=1, max_position_embeddings=4096)
    return tiny.save(source, tmp_path_factory.mktemp("long") / "source")


def updates(model, out, data, **settings):
    recipe = diffattn.finetune(model, out, data=data, dry_run=True, **settings).recipe
    return {name: recipe[name] for name in UPDATES}


def test_a_small_file_gets_the_same_useful_updates_on_any_hardware(model, out, monkeypatch):
    tickets = ROOT / "examples/tickets.csv"
    on_cpu = updates(model, out, tickets)
    assert 32 <= on_cpu["max_steps"] <= 128
    for ranks in (1, 8):
        monkeypatch.setattr(Hardware, "detect", lambda ranks=ranks: Hardware("cuda", "H100", 85e9, True, ranks))
        assert updates(model, out, tickets) == updates(model, out, tickets, micro_batch_size=4) == on_cpu


@pytest.mark.parametrize(("chars", "pack_len", "batch_size"), [(2_000, 128, 1), (40_000, 256, 4), (700_000, 2048, 8)])
def test_more_text_gives_longer_sequences_and_larger_batches(model, out, chars, pack_len, batch_size):
    """The tiny tokenizer takes a token for each character, so the batch grows sooner than with a real one."""
    once = ({"text": f"{number:<10}" + "xq" * 995} for number in range(chars // 2000))
    found = updates(model, out, once, held_out_examples=0)
    assert (found["pack_len"], found["batch_size"]) == (pack_len, batch_size)


def test_settings_that_are_given_stay(model, out):
    tickets = ROOT / "examples/tickets.csv"
    assert updates(model, out, tickets, seq_len=2048, batch_size=16) == dict(zip(UPDATES, (2048, 16, 1), strict=True))
    assert updates(model, out, tickets, pack_len=512)["pack_len"] == 512


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_places_that_the_batch_does_not_fill_change_nothing(zoo, arguments, tune, out, family):
    start = zoo.perturbed(family)
    assert "idle" in cli(*arguments(out, "--batch-size", 4, "--micro-batch-size", 3, model=start))
    assert_same_update(out, tune("even", model=start), start)
    assert update_distance(out, tune("larger", "--batch-size", 6, model=start), start) > 0.1
