"""The split, distractors, packing and the account of the rows."""

import json
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import torch

from diffattn import DataError
from diffattn.data.corpus import build_corpus
from diffattn.data.distractors import DistractorPool
from diffattn.data.drafts import CorpusSettings
from diffattn.data.encoding import Encoder
from diffattn.data.generated import generated_questions
from diffattn.data.packing import IGNORED, collate
from diffattn.data.readers import read_records
from diffattn.data.records import Chat, Passage, Question, Text
from diffattn.finetuning.schedule import Schedule
from tests.support import tiny
from tests.support.configs import FIRST
from tests.support.tiny import load, logits
from tests.support.tolerances import assert_differs, assert_same

SETTINGS = CorpusSettings(seq_len=128, prompt="{context} {question}", distractors=0, pack=True, seed=0)


def build(rows, folder, most_held_out=4, **changes):
    records = ((f"line {number}", row) for number, row in enumerate(rows, 1))
    return build_corpus("data", records, Encoder(tiny.tokenizer()), replace(SETTINGS, **changes), folder, most_held_out)


def text_of(packs):
    return "".join(tiny.tokenizer().decode(collate([packs[i]])["input_ids"][0]) for i in range(len(packs)))


def test_held_out_passages_never_appear_in_training_not_even_as_distractors(out):
    rows = [Question(f"Q{n}?", [Passage(f"[fact {n // 2}]", True)], [f"A{n}"]) for n in range(100)]
    corpus = build(rows, out, distractors=3)
    train = text_of(corpus.train)
    held_out = "".join(tiny.tokenizer().decode(row.example.ids) for row in corpus.held_out(corpus.trained_on))
    assert corpus.report.held_out == 4
    assert all((f"[fact {n}]" in train) != (f"[fact {n}]" in held_out) for n in range(50))
    assert train.count("[fact") == 4 * 96


def test_questions_that_get_too_few_distractors_are_counted(tmp_path):
    rows = [Question(f"Q{n}?", [Passage(f"[fact {n}]", True)], [f"A{n}"]) for n in range(4)]
    reports = [build(rows, tmp_path / str(count), 0, distractors=count).report for count in (3, 4)]
    assert [report.short_of_distractors for report in reports] == [0, 4]


def test_many_questions_on_few_passages_are_not_all_held_out(out):
    rows = [Question(f"Q{n}?", [Passage(f"[fact {n % 10}]", True)], ["A"]) for n in range(300)]
    assert build(rows, out, most_held_out=64).report.held_out == 30


def test_hard_distractors_share_rare_words_and_never_hold_the_answer():
    texts = [f"The town number {n} is old." for n in range(40)] + ["The okapi lives in zoos.", "The okapi eats LEAVES."]
    pool = DistractorPool(seed=0)
    for text in texts:
        pool.offer(Question("?", [Passage(text, True)], []))
    row = Question("What does the okapi eat?", [Passage("It eats leaves.", True)], ["leaves"])
    assert pool.hardest(row, 1) == [Passage("The okapi lives in zoos.", False)]
    assert len(pool.hardest(row, 99)) == 41
    assert {pool.add_to(row, pool.hardest(row, 3)).passages.index(row.passages[0]) for _ in range(60)} == {0, 1, 2, 3}


def test_every_row_is_accounted_for(out):
    def said(*contents):
        return Chat([{"role": role, "content": c} for role, c in zip(("user", "assistant"), contents, strict=False)])

    long = "x" * 200
    rows = [
        said("a", "b"),
        said(long, "b"),
        said("a"),
        Question("?", [Passage("a", True), Passage(long, False)], ["a"]),
    ]
    report = build([*rows, Question("?", [Passage(long, True)], ["a"])], out, most_held_out=0).report
    assert (report.rows, report.examples, report.cut, report.too_long, report.nothing_to_learn) == (5, 2, 1, 2, 1)
    assert (report.first_dropped, report.supervised_tokens) == ("line 2", 4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([Chat([{"role": "user", "content": "a"}])], "needs an assistant turn"),
        ([Question("?", [Passage("x" * 200, True)], ["a"])], "Raise --seq-len"),
        ([Question("?", [Passage("x", True)], [])], "field named `answers`"),
    ],
)
def test_data_with_nothing_to_learn_is_an_error(out, rows, message):
    with pytest.raises(DataError, match=message):
        build(rows, out)


def test_packing_keeps_every_example_whole(tmp_path):
    rows = [Text(f"{n}" + "x" * (n * 7 % 90)) for n in range(200)]
    packed, single = (build(rows, tmp_path / str(pack), 0, pack=pack).train for pack in (True, False))
    assert sorted(text_of(packed).split("<s>")) == sorted(text_of(single).split("<s>"))
    assert len(single) == 200
    assert packed.lengths.max() <= 128 and packed.lengths.mean() > 115


@pytest.mark.parametrize("family", FIRST)
def test_packed_documents_do_not_see_each_other(zoo, tmp_path, family):
    model = load(zoo.perturbed(family))

    def run(first, name):
        packs = build([Text(first), Text("qqqjjj"), Text("z" * 19)], tmp_path / name, 0, seq_len=24).train
        batch = collate([packs[i] for i in range(2)])
        assert (batch["labels"][batch["position_ids"] == 0] == IGNORED).all()
        assert (batch["labels"] != IGNORED).sum() == 7 + 7 + 20
        assert torch.equal(
            collate([packs[0], packs[1]], flatten=True)["position_ids"][0, 21:], batch["position_ids"][1, :16]
        )
        isolated = logits(model, batch["input_ids"], position_ids=batch["position_ids"], use_cache=False)
        return isolated[1, 8:16], logits(model, batch["input_ids"])[1, 8:16]

    (isolated, leaking), (isolated_edit, leaking_edit) = run("xxxxxx", "a"), run("kkkkkk", "b")
    assert_same(isolated_edit, isolated)
    assert_differs(leaking_edit, leaking)


def test_generated_questions_have_one_right_answer():
    rows = list(generated_questions(50, 512, seed=0))
    assert rows == list(generated_questions(50, 512, seed=0)) != list(generated_questions(50, 512, seed=1))
    for row in rows:
        (gold,) = [passage.text for passage in row.passages if passage.gold]
        assert len(row.passages) > 8
        assert sum(p.text.startswith(gold.removesuffix(row.answers[0] + ".")) for p in row.passages) == 1


@pytest.mark.sweep
def test_memory_stays_flat_when_the_corpus_grows_tenfold(tmp_path, monkeypatch):
    monkeypatch.setattr("diffattn.data.words._MOST_KNOWN", 500)  # so that the smaller corpus fills it too

    def peak(rows):
        path, encoder = tmp_path / f"{rows}.jsonl", Encoder(tiny.tokenizer())
        path.write_text("".join(f'{{"text": "{n} {"x" * 200}"}}\n' for n in range(rows)))
        tracemalloc.start()
        corpus = build_corpus("data", read_records(str(path)), encoder, SETTINGS, tmp_path / str(rows), 8)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert np.sum(corpus.train.lengths) > 190 * rows
        return size

    small = peak(4000)  # enough to fill the reader's buffers and the batches that are read ahead
    assert peak(40_000) - small < 200_000  # the text grows by 7 MB, and its tokens by 30 MB


@pytest.mark.parametrize("sizes", [(190, 10), (10, 190), (100, 100), (199, 1)])
@pytest.mark.parametrize("passages", ["ab", "cd", "ef"])
def test_few_passages_do_not_hold_out_most_of_the_questions(out, sizes, passages):
    texts = [text for text, size in zip(passages, sizes, strict=True) for _ in range(size)]
    rows = [Question(f"{n}?", [Passage(text, True)], ["x"]) for n, text in enumerate(texts)]
    assert build(rows, out, most_held_out=64).report.held_out == 10


@pytest.mark.parametrize(
    ("answer", "passages", "gold"),
    [
        ("no", ["Snow falls.", "It is no use.", "Rain."], [True, True, True]),
        ("Ann", ["Annual report.", "It was Ann's."], [False, True]),
        ("19", ["In 1990.", "There are 19."], [False, True]),
        ("5 €", ["It costs 25 €.", "It costs 5\xa0€."], [False, True]),
        ("東京", ["大阪です。", "首都は東京です。"], [False, True]),
        ("1990", ["于1991年", "于1990年"], [False, True]),
    ],
)
def test_a_passage_is_gold_only_if_it_has_the_answer_as_a_word(tmp_path, answer, passages, gold):
    (tmp_path / "a.json").write_text(json.dumps([{"question": "?", "passages": passages, "answer": answer}]))
    ((_, row),) = read_records(str(tmp_path / "a.json"))
    assert [passage.gold for passage in row.passages] == gold


@pytest.mark.parametrize("epochs", [1, 4])
def test_the_longest_sequences_come_first_but_not_their_repeats(out, epochs):
    packs = build([Text("x" * length) for length in range(10, 22)], out, 0, pack=False).train
    lengths = Schedule([packs], None, steps=3 * epochs, batch_size=4, seed=0).lengths.reshape(epochs, 12)
    assert lengths[0, :4].tolist() == sorted(packs.lengths)[:-5:-1]
    assert all(sorted(epoch) == sorted(packs.lengths) for epoch in lengths)
