"""The user's own rows, judged by their loss, by a choice among answers, or by the reply to them."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, ClassVar

import torch

from diffattn.data.answer_forms import MOST_LABELS, label_of
from diffattn.data.encoding import Encoder, Example
from diffattn.data.prompts import as_chat
from diffattn.data.records import Chat, Question, split_thought
from diffattn.errors import DataError, SettingsError
from diffattn.evaluation.grading import graded
from diffattn.evaluation.metrics import MEASURES, Metric
from diffattn.evaluation.own_rows import OwnRows, Row
from diffattn.evaluation.settings import Measure, Outcome, Settings, Task
from diffattn.evaluation.tasks.perplexity import in_blocks, unit_means
from diffattn.inference.classifying import as_classified, class_numbers
from diffattn.inference.replies import Request, note_on, request_for
from diffattn.inference.subject import Subject

TEST = "test"
FUNCTION_TOKENS = 256  # the least room for a reply that a function judges, which may show its working
_SHOWN_TOKENS = 96  # of the few replies that are only listed


@dataclass(frozen=True)
class Case:
    row: Row
    chat: Chat | None  # A piece of a text has none.

    @property
    def asked(self) -> Chat:
        """Up to its last answer, which is the only one that is taught."""
        assert self.chat is not None
        last = self.chat.taught[-1]
        return replace(self.chat, messages=self.chat.messages[: last + 1], first_supervised=last)

    @property
    def answers(self) -> list[str]:
        return self.asked.answers or [split_thought(self.asked.messages[-1])[1].strip()]


class OwnTest(Task):
    name = TEST
    ablated = True
    needs: ClassVar[str]  # of a row, in words

    def __init__(self, own: OwnRows, metric: Metric, settings: Settings, encoder: Encoder, context: int) -> None:
        self.own, self.metric, self.overlap = own, metric, own.overlap
        self._encoder, self._samples = encoder, settings.samples
        self.measures = self._measures()
        cases = [Case(row, _as_chat(row, settings.prompt)) for row in own.rows]
        self.examples = suitable = [case for case in cases if self._suits(case)]
        if not suitable:
            raise SettingsError(f"The metric {metric.name} needs {self.needs}, and no row ({own.name}) has that.")
        self.examples = [case for case, size in zip(suitable, self.sizes(encoder), strict=True) if size <= context]
        if not self.examples:
            raise DataError(f"No row ({own.name}) fits the context of {context:,} tokens. Shorten the rows.")
        counts = {
            f"lack {self.needs}": len(cases) - len(suitable),
            f"do not fit the context of {context:,} tokens": len(suitable) - len(self.examples),
        }
        self.notes = own.notes + [f"{n:,} rows of the test {why}, and are left out." for why, n in counts.items() if n]

    def _measures(self) -> dict[str, Measure]:
        return {self.metric.name: MEASURES[self.metric.name]}

    def _suits(self, case: Case) -> bool:
        return bool(case.chat and case.chat.taught and case.answers[0])

    def _size(self, case: Case, encoder: Encoder) -> int:
        raise NotImplementedError

    def sizes(self, encoder: Encoder) -> list[int]:
        sizes = []
        for case in self.examples:
            try:
                sizes.append(self._size(case, encoder))
            except ValueError as error:
                raise DataError(f"{case.row.where}: {str(error).removesuffix('.')}.") from None
        return sizes

    @cached_property
    def fingerprint(self) -> str:
        rows = [vars(case.chat or case.row.record) for case in self.examples]
        return hashlib.sha256(repr([type(self).__name__, self._manner, rows]).encode()).hexdigest()

    @property
    def _manner(self) -> Any:
        """What else decides the stored outcome."""
        return None

    def listed(self) -> list[dict[str, Any]]:
        return list(map(self._listed, self.examples))

    def _listed(self, case: Case) -> dict[str, Any]:
        record = case.row.record
        if isinstance(record, Example):
            text = self._encoder.decode(record.ids)
            return {"question": text[:200], "answers": [], "passages": [[text, False]]}
        if isinstance(record, Question):
            passages = [[passage.text, passage.gold] for passage in record.passages]
            return {"question": record.question, "answers": case.answers, "passages": passages}
        *before, question = case.asked.messages[:-1] or [{"content": ""}]
        passages = [[f"{turn['role']}: {turn['content']}", False] for turn in before]
        return {"question": question["content"], "answers": case.answers, "passages": passages}

    def _outcome(self, predictions: list[str], scores: list[float], **details: Any) -> Outcome:
        name = self.metric.name
        answers = [
            {"prediction": text, "scores": {name: score}} for text, score in zip(predictions, scores, strict=True)
        ]
        return Outcome({name: scores}, {"answers": answers, **details})


def _as_chat(row: Row, prompt: str) -> Chat | None:
    record = as_chat(row.record, prompt) if isinstance(row.record, Question) else row.record
    return record if isinstance(record, Chat) else None


def _has_answer(chat: Chat) -> bool:
    return any(chat.messages[turn]["content"].strip() or chat.messages[turn].get("tool_calls") for turn in chat.taught)


def _losses(subject: Subject, groups: list[list[Example]]) -> Iterator[torch.Tensor]:
    """For each group, those of its supervised tokens."""
    scored = iter(subject.supervised([example for group in groups for example in group]))
    return (torch.cat([piece.losses for piece in islice(scored, len(group))]) for group in groups)


class ByLoss(OwnTest):
    needs = "a text or an answer"
    counts_tokens = True

    def _suits(self, case: Case) -> bool:
        return not case.chat or _has_answer(case.chat)

    @staticmethod
    def _encoded(case: Case, encoder: Encoder) -> list[Any]:
        return list(encoder.chat(case.chat)) if case.chat else [case.row.record]

    def _size(self, case: Case, encoder: Encoder) -> int:
        return max(len(example.ids) for example in self._encoded(case, encoder))

    def run(self, subject: Subject) -> Outcome:
        """No score needs a reply, so only the first few are written, to be read."""
        losses = list(_losses(subject, [self._encoded(case, subject.encoder) for case in self.examples]))
        shown = {n: case for n, case in enumerate(self.examples[: self._samples]) if OwnTest._suits(self, case)}
        requests = [Request(subject.encoder.asking(case.asked), _SHOWN_TOKENS) for case in shown.values()]
        replies = dict(zip(shown, (reply.text for reply in subject.complete(requests)), strict=True))
        outcome = self._outcome([replies.get(n, "") for n in range(len(losses))], [own.mean().item() for own in losses])
        units = [[own] if case.chat else in_blocks(own) for case, own in zip(self.examples, losses, strict=True)]
        return replace(outcome, scores={"loss": unit_means([unit for own in units for unit in own])})


class ByPreference(OwnTest):
    needs = "a `chosen` and a `rejected` answer"

    def _suits(self, case: Case) -> bool:
        return case.chat is not None and bool(case.chat.rejected) and _has_answer(case.chat)

    @staticmethod
    def _sides(case: Case, encoder: Encoder) -> list[list[Example]]:
        assert case.chat is not None
        return [
            list(encoder.chat(replace(case.chat, messages=own))) for own in (case.chat.messages, case.chat.rejected)
        ]

    def _size(self, case: Case, encoder: Encoder) -> int:
        return max(len(example.ids) for side in self._sides(case, encoder) for example in side)

    def run(self, subject: Subject) -> Outcome:
        if subject.is_classifier:
            chats = [
                replace(case.chat, messages=own)
                for case in self.examples
                for own in (case.chat.messages, case.chat.rejected)
            ]
            totals = [-reward for reward in subject.rewards(chats)]
        else:
            sides = [side for case in self.examples for side in self._sides(case, subject.encoder)]
            totals = [own.sum().item() for own in _losses(subject, sides)]
        leads = [rejected - chosen for chosen, rejected in zip(totals[::2], totals[1::2], strict=True)]
        preferred = [
            (case.chat.messages if lead > 0 else case.chat.rejected)[-1]["content"]
            for case, lead in zip(self.examples, leads, strict=True)
        ]
        return self._outcome(preferred, [math.nan if math.isnan(lead) else float(lead > 0) for lead in leads])


class ByChoice(OwnTest):
    needs = f"choices, or one of at most {MOST_LABELS} short answers"

    @cached_property
    def _labels(self) -> list[str]:
        return self.own.forms.distinct

    @property
    def _manner(self) -> Any:
        return self._labels

    def _options(self, case: Case) -> list[str]:
        return case.asked.choices or self._labels

    def _suits(self, case: Case) -> bool:
        return super()._suits(case) and label_of(case.answers[0]) in map(label_of, self._options(case))

    def _size(self, case: Case, encoder: Encoder) -> int:
        prompt = encoder.asking(_answered(case.asked, case.answers[0]))
        return len(prompt) + max(map(len, map(encoder.answer, self._options(case))))

    @staticmethod
    def _losses(subject: Subject, chats: list[Chat], options: list[list[str]]) -> list[list[float]]:
        """A classifier scores its labels, and a reward model the chat with each option."""
        encoder = subject.encoder
        if not subject.is_classifier:
            answers = [list(map(encoder.answer, own)) for own in options]
            return subject.losses_of_options(list(map(encoder.asking, chats)), answers)
        if subject.model.config.num_labels == 1:
            answered = [_answered(chat, option) for chat, own in zip(chats, options, strict=True) for option in own]
            rewards = iter(subject.rewards(answered))
            return [[-next(rewards) for _ in own] for own in options]
        numbers = class_numbers(subject.model.config.id2label)
        logits = subject.classify([as_classified(chat, encoder) for chat in chats])
        return [
            [-found[numbers[label_of(option)]] for option in own] for found, own in zip(logits, options, strict=True)
        ]

    @property
    def options(self) -> set[str]:
        return {option for case in self.examples for option in self._options(case)}

    def run(self, subject: Subject) -> Outcome:
        options = list(map(self._options, self.examples))
        losses = self._losses(subject, [_answered(case.asked, case.answers[0]) for case in self.examples], options)
        picked = [own[found.index(min(found))] for own, found in zip(options, losses, strict=True)]
        scores = [
            math.nan if math.isnan(sum(found)) else float(label_of(choice) in map(label_of, case.answers))
            for case, choice, found in zip(self.examples, picked, losses, strict=True)
        ]
        if not self.own.forms.has_labels or self.own.forms.with_choices:  # Only labels may stand in the report.
            return self._outcome(picked, scores)
        spelled = {label_of(label): label for label in self._labels}
        rights = (spelled[label_of(case.answers[0])] for case in self.examples)
        wrong = Counter((right, taken) for right, taken, score in zip(rights, picked, scores, strict=True) if not score)
        confused = [{"right": right, "taken_for": taken, "rows": rows} for (right, taken), rows in wrong.most_common()]
        return self._outcome(picked, scores, confused=confused)


def _answered(chat: Chat, answer: str) -> Chat:
    """With a plain last answer, and so without a thought."""
    return replace(chat, messages=[*chat.messages[:-1], {"role": "assistant", "content": answer}])


class ByReply(OwnTest):
    needs = "an answer in words"
    writes = True

    def __init__(self, own: OwnRows, metric: Metric, settings: Settings, encoder: Encoder, context: int) -> None:
        super().__init__(own, metric, settings, encoder, context)
        if metric.function:  # so that most mistakes in it show before any training
            first = self.examples[0]
            metric.score(first.answers[0], first.row.given, first.row.where)

    def _measures(self) -> dict[str, Measure]:
        name = self.metric.name
        if self.metric.function:
            return {name: Measure(name, 1, ".4g", "scores {}", "rows", has_own_scale=True)}
        return {key: MEASURES[key] for key in ("exact_match", "f1")}

    @property
    def _manner(self) -> Any:
        return bool(self.metric.function)

    def _request(self, case: Case, encoder: Encoder) -> Request:
        request = request_for(encoder.asking(case.asked), case.answers, encoder)
        return Request(request.prompt, max(request.limit, FUNCTION_TOKENS)) if self.metric.function else request

    def _size(self, case: Case, encoder: Encoder) -> int:
        return request_for(encoder.asking(case.asked), case.answers, encoder).size(encoder)

    def run(self, subject: Subject) -> Outcome:
        replies = subject.complete([self._request(case, subject.encoder) for case in self.examples])
        return Outcome(details={"answers": [{"prediction": reply.text} for reply in replies]}, note=note_on(replies))

    def judged(self, outcome: Outcome) -> Outcome:
        def grades(number: int, reply: str) -> dict[str, float]:
            case, metric = self.examples[number], self.metric
            if metric.function:
                return {metric.name: metric.score(reply, case.row.given, case.row.where)}
            return graded(reply, case.answers)

        answers = [own | {"scores": grades(n, own["prediction"])} for n, own in enumerate(outcome.details["answers"])]
        scores = {key: [own["scores"][key] for own in answers] for key in self.measures}
        return Outcome(scores, {"answers": answers}, outcome.note)


def own_test(own: OwnRows, metric: Metric, settings: Settings, encoder: Encoder, context: int) -> OwnTest:
    kinds = {"loss": ByLoss, "choice": ByChoice, "preference": ByPreference}
    return kinds.get(str(metric.built_in), ByReply)(own, metric, settings, encoder, context)
