"""The default length fits the data, and no run goes on without most of it."""

import pytest

import diffattn
from diffattn.devices.hardware import Hardware
from diffattn.finetuning.memory import Memory
from diffattn.planning import defaults
from tests.support import tiny
from tests.support.rows import write_text

pytestmark = pytest.mark.skipif(not Hardware.detect().on_cpu, reason="the usual length is that of a CPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    shape = {"num_hidden_layers": 1, "max_position_embeddings": 4096}
    return tiny.save(tiny.random_model("llama", **shape), tmp_path_factory.mktemp("long"))


def rows(*lengths):
    return [{"prompt": f"{n} " + "x" * length, "completion": "Yes"} for n, length in enumerate(lengths)]


def planned(model, out, data, **settings):
    return diffattn.finetune(model, out, data=data, dry_run=True, **settings)


def test_long_rows_stay_whole_and_short_ones_are_packed_as_usual(model, out):
    data = rows(*[900] * 19, *[50] * 40)
    found = planned(model, out, data)
    assert found.data[0].examples == 59 and 900 < found.recipe["seq_len"] < 950 and found.recipe["pack_len"] == 128
    assert found.recipe["max_steps"] > 19
    assert planned(model, out, data, **found.recipe).data[0].fingerprint == found.data[0].fingerprint
    assert planned(model, out, rows(50, 50)).recipe["seq_len"] == 128


def test_the_context_and_the_memory_bound_the_length(model, out, monkeypatch):
    data = rows(50, 50, 900, 3000, 5000)
    assert planned(model, out, data).data[0].too_long == 1
    memory = Hardware.detect().memory
    monkeypatch.setattr(defaults, "estimate_memory", lambda m, recipe, *_: Memory(0, 0, memory * recipe.seq_len / 3000))
    assert planned(model, out, data).data[0].too_long == 2


def test_a_run_that_would_lose_most_rows_is_refused(model, out):
    for data, settings in ((rows(50, 5000, 5000), {}), (rows(50, 900, 900), {"seq_len": 512})):
        with pytest.raises(diffattn.DataError, match="Of its 3 rows, 2 are longer"):
            planned(model, out, data, **settings)


def test_rows_with_a_fault_count_as_lost_and_rejected_ones_do_not(model, tmp_path, out):
    table = tmp_path / "a.csv"
    table.write_text("prompt,completion\na,b\nc,#N/A\nd,#REF!\n")
    silent = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": ""}]}] * 2
    for data in (table, rows(50) + silent):
        with pytest.raises(diffattn.DataError, match=r"Of its 3 rows.* 2 have nothing to learn"):
            planned(model, out, data)
    assert planned(model, out, rows(50) + [row | {"label": False} for row in rows(60, 70)]).data[0].examples == 1


def test_more_distractors_make_a_longer_example_and_no_shorter_passages(model, tmp_path, out):
    pages = tmp_path / "pages"
    pages.mkdir()
    for number in range(12):
        page = write_text(pages / f"{number}.md", 300, seed=number)
        page.write_text(page.read_text().replace(".\n", f". The code is X{number}.\n", 1))
    data = [{"question": f"Code {n}?", "answer": f"X{n}", "page": str(n)} for n in range(12)]
    few, many = (planned(model, out, data, documents=pages, distractors=count, pack_len=512) for count in (3, 9))
    assert many.data[0].excerpt_chars == few.data[0].excerpt_chars > 300
    assert many.data[0].cut == 0 and many.data[0].tokens > 2 * few.data[0].tokens


@pytest.mark.slow
def test_a_retrofit_goes_on_with_the_length_that_it_fitted(model, out, monkeypatch):
    options = {"data": rows(600, 50, 50), "tasks": "perplexity", "lengths": [64], "samples": 1, "ablation": False}
    first = diffattn.retrofit(model, out, **options)
    assert diffattn.retrofit(model, out, **options).model.recipe == first.model.recipe
    assert first.model.recipe["seq_len"] > 600
