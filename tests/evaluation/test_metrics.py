"""Each measure, against a case whose answer is known."""

import math
import re
from itertools import permutations
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import diffattn
from diffattn.data import generated
from diffattn.data.encoding import Encoder, Example
from diffattn.evaluation.maps import probe
from diffattn.evaluation.settings import Settings
from diffattn.evaluation.tasks.attention import Attention, last_query_maps, sentence_of_each_token
from diffattn.evaluation.tasks.icl import _CLASSES, ICL
from diffattn.evaluation.tasks.needles import Needles
from diffattn.evaluation.tasks.numerics import Outliers, quantize, quantized_weights
from diffattn.evaluation.tasks.perplexity import HeldOut, Perplexity
from diffattn.evaluation.tasks.qa import QA
from diffattn.inference.subject import Scored, Subject
from diffattn.modeling_diff.diff_mix import VARIANTS
from diffattn_settings.recipe import DEFAULT_PROMPT
from tests.support import tiny
from tests.support.configs import FIRST
from tests.support.shapes import Shapes
from tests.support.tiny import load, logits, token_ids
from tests.support.tolerances import EXACT, assert_differs, assert_same

SETTINGS = Settings(lengths=[700], samples=2, seed=0, prompt=DEFAULT_PROMPT, distractors=[2, 5], text=None, qa=None)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def encoder():
    return Encoder(tiny.tokenizer())


@pytest.mark.slow
def test_perplexity_agrees_with_transformers_loss(zoo, encoder):
    model, task = load(zoo.perturbed()), Perplexity(SETTINGS, encoder)
    outcome = task.run(Subject(model, encoder, batch_size=3))
    sums = [
        (model(ids := torch.tensor([row]), labels=ids).loss.item() * (len(row) - 1), len(row) - 1)
        for row in task.examples
    ]
    expected = sum(total for total, _ in sums) / sum(count for _, count in sums)
    assert len({len(row) for row in task.examples}) > 1
    assert sum(outcome.scores["loss"]) / len(outcome.scores["loss"]) == pytest.approx(expected, rel=1e-5)
    assert outcome.details["perplexity"] == pytest.approx(math.exp(expected), rel=1e-4)
    first = torch.tensor([row[:33] for row in task.examples])
    assert outcome.details["by_position"][0]["perplexity"] == pytest.approx(
        model(first, labels=first).loss.exp().item(), rel=1e-4
    )


def test_held_out_loss_counts_only_supervised_tokens(zoo, encoder):
    model, ids = load(zoo.perturbed()), token_ids(1)
    outcome = HeldOut([Example(ids[0].tolist(), [False] * 11 + [True] * 3)]).run(Subject(model, encoder))
    expected = model(ids, labels=ids.masked_fill(torch.arange(14) < 11, -100)).loss.item()
    assert outcome.scores["loss"] == pytest.approx([expected], rel=1e-5)


class Scripted(Subject):
    """A model whose next token is given by a function of the text so far."""

    batches = SimpleNamespace(can_merge=True, longest_together=10**6)

    def continued(self, rows):
        return [[self._scored(row.prompt, option) for option in row.options] for row in rows]

    def _scored(self, prompt, option):
        texts = (self.encoder.tokenizer.decode([*prompt, *option[:at]]) for at in range(len(option)))
        is_greedy = torch.tensor([self.encoder.tokens(self.model(text))[0] for text in texts]) == torch.tensor(option)
        return Scored(1 - is_greedy.float(), is_greedy)


@pytest.mark.slow
def test_needles_with_a_reader_that_misses_the_middle(encoder):
    def read(text):
        asked = re.search(r"(safe \w+ is)( ?\d*)$", text)
        found = asked and re.search(asked[1] + r"( \d+)", text)
        if not found or 0.3 < found.start() / len(text) < 0.6:
            return "?"
        return found[1].removeprefix(asked[2]) + "."

    task = Needles(SETTINGS, encoder)
    assert all(560 < len(example.encode(encoder)[0]) <= 700 for example in task.examples)
    cells = task.run(Scripted(read, encoder)).details["cells"]
    assert [cell["found"] for cell in cells] == [1, 0, 1] * 2
    keys = re.findall(r"safe (\w+) is", task.examples[-1].context)
    assert len(keys) == len(set(keys)) == 17
    assert set(keys) <= set(map("".join, permutations(keys[0])))


def test_icl_with_a_reader_that_knows_two_classes(encoder):
    def classify(text):
        rows = re.findall(r"Input: (.*)\nLabel: ?(\w?)", text)
        known = next((set(words) for words in _CLASSES[:2] if rows and set(words) & set(rows[-1][0].split())), None)
        if not rows or known is None:
            known = set(_CLASSES[0])  # a wrong guess
        label = next((label for shot, label in rows[:-1] if known & set(shot.split())), "?")
        return label if text.endswith(" ") else f" {label}"

    details = ICL(SETTINGS, encoder).run(Scripted(classify, encoder)).details
    assert details["by_shots"] == [{"shots": n, "accuracy": 0.5, "spread": 0} for n in (4, 16)]


def test_evaluation_shares_no_template_with_the_generated_training_data(encoder):
    def trigrams(texts):
        return {
            t for text in texts for t in zip(*(re.findall(r"\w+", text.lower())[n:] for n in range(3)), strict=False)
        }

    def texts_of(rows):
        return [text for row in rows for text in (row.question, *(passage.text for passage in row.passages))]

    evaluation = texts_of(e.row for e in QA(SETTINGS, encoder).examples)
    evaluation += [e.prompt(encoder) for e in Needles(SETTINGS, encoder).examples]
    assert not trigrams(evaluation) & trigrams(texts_of(generated.generated_questions(50, 512, seed=0)))


@pytest.mark.parametrize("family", FIRST)
def test_the_probe_changes_no_logit(zoo, family, monkeypatch):
    monkeypatch.setattr(probe, "BLOCK", 4)
    model = load(zoo.perturbed(family, "shared"))
    with probe.probing(model, queries=[0]) as probed:
        found = logits(model, use_cache=False)
    assert len(probed.rows) == 3
    assert_same(found, logits(model))


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_last_querys_map_is_the_eager_one(zoo, encoder, variant):
    folder, ids = zoo.perturbed("gemma2", variant), token_ids(1)
    expected = torch.stack(load(folder, "eager")(ids, output_attentions=True).attentions)[:, 0, :, -1]
    assert_same(
        last_query_maps(Subject(load(folder), encoder), ids[0].tolist()), expected / expected.sum(-1, keepdim=True)
    )


def test_the_built_in_diffllama_gets_its_signed_map(zoo, encoder, out):
    diffattn.convert(zoo.source("llama"), out, variant="paper")
    exported = diffattn.export(tiny.perturb(out, blend=1), out.with_name("exported"), to="diffllama").output
    found, expected = (last_query_maps(Subject(load(f), encoder), token_ids(1)[0].tolist()) for f in (exported, out))
    assert expected.min() < 0
    assert_same(found, expected)


def test_attention_shares_of_a_uniform_model_are_token_shares(zoo, encoder):
    model, task = load(zoo.source("llama")), Attention(SETTINGS, encoder)
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight.zero_(), layer.self_attn.q_proj.bias.zero_()
    example = task.examples[0]
    ids, sentences = sentence_of_each_token(example, encoder)
    needle = torch.tensor(ids)[sentences == example.asked[0][0]]
    assert encoder.tokenizer.decode(needle).strip() == example.sentences[example.asked[0][0]]
    assert encoder.tokenizer.decode(torch.tensor(ids)[sentences >= 0]) == example.context
    scores = {key: values[0] for key, values in task.run(Subject(model, encoder)).scores.items()}
    answer, rest = len(needle) / len(ids), ((sentences >= 0).sum().item() - len(needle)) / len(ids)
    assert scores == pytest.approx(
        {"answer": answer, "rest": rest, "answer_absolute": answer, "rest_absolute": rest}, rel=1e-4
    )


@pytest.mark.slow
def test_attention_statistics_need_memory_linear_in_the_context(zoo, encoder):
    def largest_tensor(length):
        with Shapes() as shapes:
            last_query_maps(subject, token_ids(1, length)[0].tolist())
        return max(shape.numel() for shape in shapes.seen)

    subject = Subject(load(zoo.perturbed("gemma2")), encoder)
    assert largest_tensor(2048) == 4 * largest_tensor(512)


def test_outliers_equal_those_of_the_whole_tensors(zoo, encoder):
    model, task = load(zoo.source("smollm3")), Outliers(SETTINGS, encoder)
    ids, seen = torch.tensor(task.examples[:1]), []
    scores = {key: values[0] for key, values in task.run(Subject(model, encoder)).scores.items()}
    hidden = torch.cat(model(ids, output_hidden_states=True).hidden_states[1:-1]).abs()
    with probe.probing(model, lambda values, visible: seen.append(values[..., visible].flatten()) or values):
        model(ids, use_cache=False)
    found = torch.cat(seen).abs()
    expected = [found.max(), found.median(), hidden.max(), hidden.median()]
    assert list(scores.values()) == pytest.approx([value.item() for value in expected], rel=0.005)


def test_quantization(zoo):
    assert quantize(torch.tensor([[7.0, 2.4, -3.6], [0.7, 0.24, 0.0]]), 4).flatten().tolist() == pytest.approx(
        [7, 2, -4, 0.7, 0.2, 0]
    )
    model, rounded = load(zoo.perturbed("llama", "v2")), load(zoo.perturbed("llama", "v2"))
    for module in rounded.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.copy_(quantize(module.weight, 4))
    before = logits(model)
    with quantized_weights(model, 4):
        assert_same(logits(model), logits(rounded), EXACT)
    assert_differs(logits(rounded), before)
    assert_same(logits(model), before, EXACT)


def test_the_ablation_takes_away_exactly_the_second_map(zoo, encoder):
    model = load(zoo.perturbed())
    for layer in model.model.layers:
        layer.self_attn.diff_mix.gain.fill_(1)
    with diffattn.second_map(model, 0):
        assert_same(logits(model), logits(load(zoo.source("llama"))))
    assert_differs(logits(model), logits(load(zoo.source("llama"))))


def test_a_model_without_the_attention_interface_is_not_probed():
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("bloom", n_layer=1, hidden_size=8, n_head=2, vocab_size=9)
    )
    with pytest.raises(probe.NotProbeable), probe.probing(model):
        pass
