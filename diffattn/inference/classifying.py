"""A classifier's or a reward model's own scores, which stand in for the likelihoods of a language model."""

from collections.abc import Iterator, Mapping

from diffattn.data.answer_forms import label_of
from diffattn.data.encoding import Encoder
from diffattn.data.records import Chat
from diffattn.inference.batches import Batches, Shape


def class_logits(batches: Batches, asked: Mapping[int, list[int]]) -> Iterator[dict[int, list[float]]]:
    """The model reads its last token that is no padding. One without a token for padding takes a row at a time."""
    padding = batches.model.config.get_text_config().pad_token_id
    batches = Batches(batches.model, 1) if padding is None else batches

    def work(keys: list[int]) -> list[list[float]]:
        width = max(len(asked[key]) for key in keys)
        ids = batches.tensor([asked[key] + [padding] * (width - len(asked[key])) for key in keys])
        return batches.model(ids, use_cache=False).logits.float().tolist()

    for keys, found in batches.each({key: Shape(len(ids)) for key, ids in asked.items()}, work):
        yield dict(zip(keys, found, strict=True))


def as_rewarded(chat: Chat, encoder: Encoder) -> list[int]:
    """The whole chat, as TRL trains a reward model on it."""
    tokenizer = encoder.tokenizer
    if tokenizer.chat_template:
        return encoder.tokens(encoder.template.whole(chat))
    return tokenizer("".join(turn["content"] for turn in chat.messages)).input_ids + encoder.eos


def as_classified(chat: Chat, encoder: Encoder) -> list[int]:
    """The text before the answer, as a pipeline would give it."""
    return encoder.tokenizer("\n\n".join(turn["content"] for turn in chat.messages[:-1])).input_ids


def class_numbers(names: Mapping[int, str]) -> dict[str, int]:
    """A row may give its label by name or by number."""
    return {str(number): number for number in names} | {label_of(name): number for number, name in names.items()}
