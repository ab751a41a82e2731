"""The arguments of each command. Commands that share settings inherit them from one group."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, field
from typing import Any

from diffattn_settings.declaring import declared, required, setting

PathLike = str | os.PathLike[str]
Rows = Iterable[Any]  # a `Dataset`, a `DatasetDict` or a list of dicts
Loaded = Any  # a model or a tokenizer


@declared
class ReadsModel:
    _: KW_ONLY
    revision: str | None = setting(None, "The branch, tag or commit to read, if the model is on the Hub.")


@declared
class TakesAdapters:
    _: KW_ONLY
    base: PathLike | None = setting(None, "The base of an adapter, in place of the one that it names.", "MODEL")


@declared
class WritesFolder:
    _: KW_ONLY
    overwrite: bool = setting(False, "Permit losing the earlier work that a changed input makes obsolete.")


@declared
class Uploads:
    _: KW_ONLY
    public: bool = setting(False, "Create the repo as a public one. A new repo is private by default.")
    private: bool = setting(False, "Refuse to upload if the repo exists and is public.")
    overwrite: bool = setting(False, "Replace an unrelated model that the repo holds.")


@declared
class WritesModel(Uploads):
    _: KW_ONLY
    push_to_hub: str | None = setting(None, "Upload the result to `owner/name` or `owner/name@branch`.", "REPO")
    overwrite: bool = setting(
        False,
        "Permit losing the earlier work that a changed input makes obsolete, and an unrelated model in that repo.",
    )


@declared
class Rehearses:
    _: KW_ONLY
    card: str | None = setting(
        None, "With `--dry-run`: plan for these GPUs, as in `H100x8`. The model may be a bare config.", "NAME[xCOUNT]"
    )


@declared
class Converting:
    _: KW_ONLY
    variant: str | None = setting(
        None, "`split`, `shared`, `grouped`, `v2` or `paper`. By default `split` if the model can take it, or `shared`."
    )
    layers: str | Sequence[int] | None = setting(None, "The layers to convert, as in `0,8-29`. All by default.")
    lambda_init: float | str | None = setting(None, "λ at the start: a number strictly between 0 and 1, or `paper`.")
    verify: bool = setting(True, "Check that the converted model gives the logits of its source.")


@declared
class ReadsText:
    _: KW_ONLY
    encoding: str | None = setting(
        None, "That of text files without a byte-order mark, such as `cp1252`. UTF-8 by default.", "NAME"
    )


@declared
class ReadsRows(ReadsText):
    _: KW_ONLY
    columns: str | Mapping[str, str] | None = setting(
        None, "Your names for the fields of a row, as in `question=query,context=body`.", "FIELD=COLUMN,..."
    )
    documents: PathLike | None = setting(None, "A folder of Markdown or text pages, which questions name.", "DIR")


@declared
class Training(ReadsRows):
    _: KW_ONLY
    data: PathLike | Rows | Sequence[PathLike | Rows] | None = setting(
        None,
        "A file, folder or Hub data set, with an optional `=WEIGHT`. Several are mixed. Generated examples by default.",
        several=True,
    )
    eval_data: PathLike | Rows | None = setting(
        None, "Data for the held-out loss. By default a part of the training data."
    )
    settings: dict[str, Any] = field(default_factory=dict)  # those of the recipe that the call itself gives

    def __post_init__(self) -> None:
        if isinstance(self.data, Iterator):  # of paths or of rows; it could be read only once
            object.__setattr__(self, "data", list(self.data))


@declared
class Measuring(ReadsRows):
    _: KW_ONLY
    test: PathLike | Rows | None = setting(
        None, "Your rows for the verdict: any that training reads, or preference pairs.", "FILE"
    )
    metric: str | Callable[[str, Any], float] | None = setting(
        None,
        "What decides: `loss`, `exact_match`, `f1`, `choice`, `preference`, `MODULE:FUNCTION` or `lm_eval:TASK`. "
        "By default the form of the rows chooses.",
        "NAME",
    )
    tasks: str | Sequence[str] | None = setting(
        None, "Some of `perplexity,needles,qa,attention,outliers,quantization,icl`, or `none`. All by default."
    )
    text: PathLike | None = setting(None, "Plain text for the tasks that read text. A short packaged one by default.")
    qa: PathLike | None = setting(None, "Questions with passages and answers, for `qa`. Generated ones by default.")
    as_is: bool = setting(False, "Ask each row of `--qa` once, with its own passages in their order.")
    lengths: str | Sequence[int] | None = setting(None, "Context lengths in tokens, as in `1024,4096`.")
    samples: int | None = setting(
        None,
        "The examples in a cell of a task: 20, or 4 on a CPU. Without it, all your questions are asked.",
    )
    ablation: bool = setting(True, "Also measure each second map switched off, and the collapse of a winner.")
    collapse: bool = setting(False, "Measure the collapse of every differential model.")


@declared
class Evaluating(Measuring):
    """`retrofit` does not take these, because its flags of the same names belong to fine-tuning."""

    _: KW_ONLY
    distractors: str | Sequence[int] | None = setting(None, "Numbers of distractor passages for `qa`, as in `3,9`.")
    seed: int = setting(0, "Seeds the examples.")
    prompt: str | None = setting(None, "The prompt for `qa`. By default the one that the models were fine-tuned with.")
    batch_size: int | None = setting(None, "The most sequences to run at once. By default the free memory decides.")
    load_in_4bit: bool = setting(False, "Hold the weights in 4 bits, with bitsandbytes.")


@declared
class Convert(Converting, Rehearses, ReadsModel, TakesAdapters, WritesModel):
    """Give a checkpoint differential attention. The result computes what the source did."""

    source: PathLike = required("A Hub id or a folder: a model, an adapter or a training checkpoint.")
    output: PathLike = required("The folder to write.")
    _: KW_ONLY
    dry_run: bool = setting(False, "Work out the costs from the config and the headers, and write nothing.")


@declared
class ConvertModel(Converting):
    model: Loaded = required("A causal language model from `from_pretrained`.")


@declared
class Finetune(Training, Rehearses, ReadsModel, TakesAdapters, WritesModel):
    """Fine-tune a converted model, or a plain one as a control. Run it again to go on after an interruption."""

    model: PathLike = required("A Hub id or a folder: a model, an adapter or a training checkpoint.")
    output: PathLike = required("The folder to write: a merged model, with `adapter/` and `checkpoints/` inside.")
    _: KW_ONLY
    recipe: PathLike = setting("lora", "`lora`, `qlora`, `second-map`, `attention`, `full`, `temperature` or a file.")
    match: PathLike | None = setting(None, "Be the control of this tuned model: train as many parameters.", "MODEL")
    callbacks: Sequence[Any] = setting((), "`TrainerCallback`s to add to the `Trainer`.", no_flag=True)
    dry_run: bool = setting(False, "Read the data and show its first examples, and write nothing.")


@declared
class Evaluate(Evaluating, TakesAdapters, WritesFolder):
    """Put models side by side on identical examples. Run it again to go on after an interruption."""

    models: PathLike | Loaded | Sequence[PathLike | Loaded] | Mapping[str, Any] = required(
        "Hub ids or folders of causal models. In Python, a dict names arms.",
        "MODEL...",
        several=True,
        may_be_empty=True,
    )
    out: PathLike = required("The folder for `results.json` and `report.html`.", "DIR", flag=True)
    _: KW_ONLY
    arm: str | Sequence[str] | None = setting(
        None,
        "An arm's models, one for each seed. The names `control` and `source` give those roles. It may be repeated.",
        "NAME=MODEL,...",
        several=True,
    )
    baseline: PathLike | Loaded | None = setting(
        None, "The model to compare the others with. The first by default.", "MODEL"
    )
    tokenizer: PathLike | Loaded | None = setting(None, "For the models that are loaded already or have no tokenizer.")
    all_ranks: bool = setting(
        False, "Divide the examples among a launcher's processes, which must all make this call.", on_in_cli=True
    )


@declared
class Comparing(Training, Measuring, Rehearses, ReadsModel, WritesModel):
    """What `retrofit` and `pretrain` share."""

    _: KW_ONLY
    lr: float | str | Sequence[float] | None = setting(
        None, "Peak learning rates, as in `3e-4,1e-3`. Each arm keeps its best. The default goes by the model."
    )
    seeds: int = setting(1, "How often to train each arm. It takes 3 to learn much about the luck of a run.")
    arms: Mapping[str, Mapping[str, Any]] | None = setting(
        None,
        "Names, each with settings of the conversion and the recipe. The command's are their defaults.",
        no_flag=True,
    )
    dry_run: bool = setting(False, "Show the plan and what it would cost, and write nothing.")


@declared
class Retrofit(Converting, Comparing, TakesAdapters):
    """Convert, fine-tune, evaluate and report. Run it again to go on after an interruption."""

    source: PathLike = required("A Hub id or a folder: a model, an adapter or a training checkpoint.")
    output: PathLike = required("The folder to write, with one folder inside for each stage.")
    _: KW_ONLY
    variant: Any = setting(None, "Some of `split,shared,grouped,v2,paper`, to try each. By default as for `convert`.")
    context_length: int | None = setting(None, "Extend the context of all arms to this many tokens, by scaling RoPE.")
    control: bool = setting(False, "Also train the source with the same data and recipe, for a fair comparison.")
    recipe: PathLike | None = setting(None, "As for `finetune`. By default `lora`, or `qlora` if the GPU is small.")


@declared
class Pretrain(Comparing):
    """Train from random weights, beside a plain control of equal size. Run it again to go on after an interruption."""

    config: PathLike | Sequence[PathLike] = required(
        "A size such as `3m` or `830m`, a `config.json`, or a model's folder or Hub id. Several, as in `3m,10m,30m`."
    )
    output: PathLike = required("The folder to write, with a folder inside for each model and for the report.")
    _: KW_ONLY
    data: PathLike | Rows | Sequence[PathLike | Rows] | None = setting(
        None, "A file, folder or Hub data set, with an optional `=WEIGHT`. Several are mixed.", several=True
    )
    tokens: int | str | None = setting(None, "The tokens that each model trains on, as in `10B`. One pass by default.")
    variant: str | Sequence[str] | None = setting(
        None, "Some of `v2,paper,split,shared,grouped,diffllama`. By default the config's own, or else `v2`."
    )
    control: bool = setting(False, "Also train plain attention, with as many parameters and the same tokens.")
    tokenizer: PathLike | None = setting(
        None, "A folder or Hub id. By default the config's, or one made from the data."
    )
    vocab_size: int | None = setting(None, "The most tokens in a tokenizer that is made from the data: 8,192.")
    recipe: PathLike | None = setting(None, "A YAML file with settings of the recipe.")
    prepare_only: bool = setting(False, "Stop once the data is tokenized. That needs no GPU, and can take hours.")


@declared
class Export(ReadsModel, TakesAdapters, WritesModel):
    """Write a converted model as a plain one, for llama.cpp, Ollama and other engines."""

    model: PathLike = required("A Hub id or a folder: a model, an adapter or a training checkpoint.")
    output: PathLike = required("The folder to write.")
    _: KW_ONLY
    to: str = required("`stock` for a `split` or `shared` model, or `diffllama` for a `paper` one.", flag=True)
    dtype: str | None = setting(None, "`float32`, `bfloat16` or `float16`. The model's own by default.")


@declared
class Collapse(ReadsRows, ReadsModel, TakesAdapters, WritesModel):
    """Give plain attention back to the layers that do not need two maps. This is an approximation."""

    model: PathLike = required("A Hub id or a folder: a model, an adapter or a training checkpoint.")
    output: PathLike = required("The folder to write.")
    _: KW_ONLY
    data: PathLike | Rows | None = setting(None, "Data like that which the model will meet. General text by default.")
    max_kl: float = setting(0.01, "The most that the predictions may move, as mean KL in nats a token.")
    all: bool = setting(False, "Collapse every layer, whatever the KL.")
    tokens: int | None = setting(None, "The tokens to fit, choose and report on: 32,768, or 8,192 without CUDA.")
    seq_len: int | None = setting(None, "Tokens in a sequence: 2048, or 512 without CUDA, or the model's context.")


@declared
class View(ReadsText, TakesAdapters, WritesFolder):
    """Write a page that shows where each head looks in a text."""

    models: PathLike | Loaded | Sequence[PathLike | Loaded] = required(
        "Hub ids or folders of causal models with one tokenizer.", "MODEL...", several=True
    )
    text: PathLike = required("The text itself, or a file that holds it.", "TEXT|FILE", flag=True)
    out: PathLike = required("The folder for `view.html`.", "DIR", flag=True)
    _: KW_ONLY
    queries: str | Sequence[int] | None = setting(
        None, "The tokens whose attention is kept, as in `10,40-45` or `-1`. By default the last ones that fit 16 MB."
    )
    chat: bool = setting(False, "Put the text in the chat template, as a question that is about to be answered.")
    tokenizer: PathLike | Loaded | None = setting(None, "For the models that are loaded already or have no tokenizer.")


@declared
class Push(Uploads):
    """Upload a model to the Hugging Face Hub, in one commit."""

    model: PathLike = required("A folder, or a Hub id to copy.")
    repo: str = required("The repo, as `owner/name`. It is created if need be.")
    _: KW_ONLY
    revision: str | None = setting(None, "The branch to write. `main` by default.")
    adapter: bool = setting(False, "Upload only the model's LoRA adapter.")
    base: str | None = setting(None, "The base of an adapter. With `--adapter`, it must be a Hub id.")


@declared
class Inspect(ReadsModel, TakesAdapters):
    """Show a model's variant, its costs, λ by layer and how far its groups have moved apart."""

    model: PathLike | Loaded = required("A Hub id or a folder. A Hub repo's weights are not downloaded.")
