"""The study's examples, scoring and intervals against known answers, and the whole command at toy size."""

import math
import random
import shutil
from collections import Counter
from contextlib import nullcontext

import pytest
import torch

import diffattn
from benchmarks.study import __main__ as command
from benchmarks.study.arms import CANDIDATES, finals_focus, retrieval_layers
from benchmarks.study.examples import chats, contexts, question, split_by_title, with_text, write_rows
from benchmarks.study.focus import focus_loss, focusing
from benchmarks.study.runs import Study
from benchmarks.study.scoring import answer_losses, ask, gold_while_copying
from benchmarks.study.summary import interval
from diffattn import SettingsError
from diffattn.data.encoding import Encoder
from diffattn.data.prompts import as_chat
from diffattn.evaluation.subject import Subject
from diffattn.evaluation.tasks.attention import last_query_maps
from diffattn.evaluation.tasks.qa import ANSWER_TOKENS
from diffattn.weights.opening import open_model
from diffattn_settings.recipe import DEFAULT_PROMPT
from tests.support import tiny
from tests.support.tolerances import assert_same


def rows(count, start=0):
    return [
        {"question": f"{'w' * (n % 3)}{n}?", "answers": [f"a{n}."], "title": f"t{n // 2}", "context": f"k{n % 4} a{n}."}
        for n in range(start, start + count)
    ]


def test_contexts_use_each_row_once_and_hold_one_answer_to_each_question():
    given = rows(40)
    given[1]["context"] += " a5."
    built = list(contexts(given, 8))
    assert sorted(row["question"] for context in built for row in context) == sorted(row["question"] for row in given)
    assert not any(given[1] in context and given[5] in context for context in built)
    assert len({row["context"][:2] for row in built[0]}) == 1  # passages that share a rare word come together


def test_no_article_is_both_trained_on_and_chosen_on():
    held_out, rest = split_by_title(rows(40), 7)
    assert (len(held_out), len(rest)) == (8, 32)
    assert not {row["title"] for row in held_out} & {row["title"] for row in rest}


@pytest.mark.slow
def test_questions_side_by_side_are_scored_as_if_each_were_alone(zoo):
    subject, context = Subject.load(open_model(zoo.perturbed()), torch.float32, False, 1), rows(4)
    answers, losses = ask(subject, context, [(1, 2)]), answer_losses(subject, context)
    copying = []
    for row, found, loss in zip(context, answers, losses, strict=True):
        chat = as_chat(question(row, context), DEFAULT_PROMPT)
        prompt, example = subject.encoder.prompt(chat.messages[:-1]), next(subject.encoder.chat(chat))
        assert found["prediction"] == subject.complete([(prompt, ANSWER_TOKENS)])[0].text.strip().partition("\n")[0]
        assert loss == pytest.approx(subject.score([example.ids])[0].losses[example.supervised[1:]].sum().item(), 1e-4)
        gold = subject.encoder.tokens(row["context"])
        start = next(i for i in range(len(prompt)) if prompt[i : i + len(gold)] == gold)
        on_gold = last_query_maps(subject, prompt)[..., start : start + len(gold)].sum(-1).mean().item()
        assert found["gold"] == pytest.approx(on_gold, abs=1e-5)
        weights = last_query_maps(subject, prompt)[1, 2].abs()
        in_head = (weights[start : start + len(gold)].sum() / weights.sum()).item()
        assert found["gold_in_retrieval_heads"] == pytest.approx(in_head, abs=1e-5)
        begun = prompt + subject.encoder.tokens(" " + row["answers"][0])[:1]
        copying.append(last_query_maps(subject, begun)[..., start : start + len(gold)].sum(-1))
    assert_same(gold_while_copying(subject, context), torch.stack(copying).mean(0))
    assert len(set(losses)) == len({found["gold"] for found in answers}) == 4


def test_intervals_are_paired_and_count_the_seeds():
    rng = random.Random(0)
    base = [[float(rng.random() < 0.5) for _ in range(10)] for _ in range(40)]

    def shifted(*amounts):
        return [[[score + amount for score in context] for context in base] for amount in amounts]

    mean, low, high = interval(shifted(0))
    assert high - low == pytest.approx(2 * 1.96 * (mean * (1 - mean) / 400) ** 0.5, rel=0.25)
    assert interval(shifted(0.1, 0.1, 0.1), shifted(0, 0, 0)) == pytest.approx((0.1, 0.1, 0.1))
    # Seeds 0.3, 0 and 0 apart: a standard error of 0.1, with two degrees of freedom.
    assert interval(shifted(0.3, 0, 0), shifted(0, 0, 0)) == pytest.approx((0.1, 0.1 - 0.4303, 0.1 + 0.4303), abs=1e-3)


def test_the_controls_get_as_many_candidates_and_any_loss_that_the_retrofit_gets():
    assert len(set(Counter(candidate.kind for candidate in CANDIDATES.values()).values())) == 1
    best = {"differential": "v2", "lora": "lora-1e-3", "temperature": "temperature-1e-2"}
    assert not finals_focus(best)
    assert finals_focus(best | {"differential": "split-focus"})
    assert finals_focus(best | {"lora": "lora-focus"})


def test_every_fourth_example_is_a_whole_paragraph_and_none_comes_twice(zoo):
    encoder = Encoder(open_model(zoo.converted()).tokenizer)
    paragraphs = [" ".join(word * 100) for word in "ab"]
    mixed = with_text([{"number": n} for n in range(10)], " = Title = \n {} \n\n {} \n".format(*paragraphs), encoder)
    assert [example.get("number") for example in mixed] == [0, 1, 2, None, 3, 4, 5, None, 6, 7, 8, 9]
    assert sorted(example["text"] for example in mixed if "text" in example) == paragraphs


def test_retrieval_layers_go_by_their_best_head():
    assert retrieval_layers([[0.3, 0.3], [0, 0.5], [0, 0], [0.4, 0], [0.2, 0.2], [0, 0.1]]) == [1, 3]


def test_the_focus_loss_counts_negative_weight_on_distractors_against_a_head():
    maps = torch.tensor([[[0.9, 0.2, 0.3, -0.3]], [[0.0, 0.5, 0.25, 0.25]]])
    found = focus_loss(maps, passages=torch.tensor([-1, 0, 1, 1]), gold=torch.tensor([0]))
    assert found.item() == pytest.approx(-(math.log(0.25) + math.log(0.5)) / 2)


@pytest.mark.slow
def test_the_focus_loss_draws_a_combined_map_to_the_gold_passage(zoo, tmp_path):
    encoder = Subject.load(open_model(zoo.converted()), torch.float32, False, 1).encoder
    (example,) = chats(rows(4), encoder)
    context = sorted(rows(4), key=lambda row: example["messages"][0]["content"].index(row["context"]))
    assert [context[number]["answers"][0] for number in example["gold"]] == [
        m["content"] for m in example["messages"][1::2]
    ]

    def on_gold(name, extra):
        write_rows(tmp_path / "train.jsonl", [{"messages": example["messages"]}])
        settings = {
            "max_steps": 12,
            "lr": 3e-3,
            "batch_size": 1,
            "attn_implementation": "eager",
            "held_out_examples": 0,
        }
        with extra:
            tuned = diffattn.finetune(zoo.converted(), tmp_path / name, data=tmp_path / "train.jsonl", **settings)
        subject = Subject.load(open_model(tuned.output), torch.float32, False, 1)
        prompt = encoder.prompt(example["messages"][:1])
        passages, weights = (
            torch.tensor(example["passages"][: len(prompt)]),
            last_query_maps(subject, prompt)[1, 2].abs(),
        )
        return weights[passages == example["gold"][0]].sum() / weights[passages >= 0].sum()

    assert on_gold("focused", focusing([(1, 2)], [example])) > on_gold("usual", nullcontext()) + 0.2


@pytest.mark.sweep
def test_the_study_runs_in_stages_and_resumes(tmp_path, out, monkeypatch):
    kept = ("split-2e-4", "shared-blurred", "split-retrieval-layers", "lora-focus", "temperature-1e-2")
    for name in CANDIDATES.keys() - set(kept):
        monkeypatch.delitem(CANDIDATES, name)
    model = tiny.save(tiny.random_model("llama", max_position_embeddings=1024), tmp_path / "source")
    write_rows(tmp_path / "nq-train.jsonl", rows(96))
    (tmp_path / "wikitext2-valid.txt").write_text("It is a sea. " * 25)
    arguments = f"{out} --data {tmp_path} --model {model} --tokens 1400 --screen-tokens 200 --development 4".split()
    arguments += "--seeds 2 --samples 1 --precision fp32".split()
    command.main([*arguments, "--until", "screen"])  # before the test files exist

    write_rows(tmp_path / "nq-test.jsonl", rows(18, start=100))
    (tmp_path / "wikitext2-test.txt").write_text("A road leads over the hill. " * 20)
    screened = {path: path.stat().st_mtime_ns for path in (out / "results").rglob("*.json")}
    for lost in ("runs", "examples"):
        shutil.rmtree(out / lost)
    command.main(arguments)
    assert len(screened) == 7  # with the source and the settings
    assert screened == {path: path.stat().st_mtime_ns for path in screened}

    study = Study(out, out / "results", model, "fp32")
    ours, control = (study.result("final", f"{arm}-1") for arm in ("differential", "lora"))
    assert control["trained_parameters"] == pytest.approx(ours["trained_parameters"], rel=0.01)
    assert sum(map(len, ours["answers"])) == 18
    seen = [path.read_text() for path in out.glob(f"runs/final/*-{ours['steps']}-steps-*/train.jsonl")]
    assert len(seen) == 6
    assert len(set(seen)) == 1
    assert "lora, equal time" in (out / "summary.md").read_text()
    assert '"text": "It is a sea.' in seen[0]
    assert "needles.hard" in study.result("final", "report")["measures"]
    assert "Needles found" in (out / "report.html").read_text()
    with pytest.raises(SettingsError, match="`tokens` was 1400"):
        command.main([*arguments, "--tokens", "500"])
