"""The tokenizer of a pretraining: the user's, the config's, or a small one that is made from the data."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedConfig, PreTrainedTokenizerFast

from diffattn.data.prompts import as_chat
from diffattn.data.records import Question, Record, Text
from diffattn.errors import CheckpointError, SettingsError
from diffattn.planning.pretrain.configs import Size
from diffattn.runs.fingerprints import files_digest
from diffattn.weights.location import Location, locate
from diffattn.weights.model import config_from_dict
from diffattn.weights.side_files import has_vocabulary, load_tokenizer, vocabulary_files
from diffattn_settings.commands import Pretrain

DEFAULT_VOCABULARY = 8192
_FEWEST, _MOST = 257, 1 << 20  # the fewest are the bytes and the end of a text
SAMPLE_CHARS = 10_000_000
_END = "<|endoftext|>"


def given_tokenizer(options: Pretrain, first: Size) -> tuple[Any | None, str | None]:
    """With a hash of its files. Both are `None` if one has to be made."""
    location: Location | None = first.location if options.tokenizer is None else locate(options.tokenizer)
    if location is None or not has_vocabulary(location):
        if options.tokenizer is not None:
            raise CheckpointError(f"{options.tokenizer} has no tokenizer files. Give the folder that holds them.")
        if options.vocab_size is not None and not _FEWEST <= options.vocab_size <= _MOST:
            raise SettingsError(f"--vocab-size must be from {_FEWEST} to {_MOST:,}.")
        return None, None
    if options.vocab_size is not None:
        raise SettingsError(f"--vocab-size has no effect, because {location.name} has a tokenizer. Leave it out.")
    names = sorted(vocabulary_files(location.files))
    location.fetch(names)
    config = config_from_dict(first.plain) if options.tokenizer is None else PreTrainedConfig()
    return load_tokenizer(location, config), files_digest({name: location.folder / name for name in names})


def trained_tokenizer(sources: Iterable[Iterator[Record]], chars: int, vocab_size: int, prompt: str) -> Any:
    """Byte-level BPE, from the first `chars` characters of each source. It can encode any text."""
    lines: list[str] = []  # read before the training, so that a fault in the data is raised here
    for records in sources:
        left = chars
        for record in records:
            record = as_chat(record, prompt) if isinstance(record, Question) else record
            text = record.text if isinstance(record, Text) else "\n".join(turn["content"] for turn in record.messages)
            lines += text[:left].splitlines(keepends=True)
            left -= len(text)
            if left <= 0:
                break

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(lines, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END)


def vocabulary_settings(tokenizer: Any | None, options: Pretrain, size: Size) -> dict[str, Any]:
    """What a config needs to fit the tokenizer. Rows are added up to a multiple of 64, which suits a GPU."""
    if tokenizer is None:
        tokens = options.vocab_size or DEFAULT_VOCABULARY
        bos = eos = 0
    else:
        tokens = max(tokenizer.get_vocab().values()) + 1
        eos = tokenizer.eos_token_id
        bos = eos if tokenizer.bos_token_id is None else tokenizer.bos_token_id  # some families' configs need one
    is_own = options.tokenizer is None and size.location and has_vocabulary(size.location)
    if is_own and size.plain["vocab_size"] >= tokens:
        return {}
    keys = ["vocab_size", *(key for key in size.plain if key.startswith("vocab_size"))]
    rows = dict.fromkeys(keys, math.ceil(tokens / 64) * 64)
    # A padding token's row would not be trained, and many tokenizers pad with the end of a text.
    return rows | {"bos_token_id": bos, "eos_token_id": eos, "pad_token_id": None}
