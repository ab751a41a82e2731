"""The settings of a fine-tuning run. Each can be given in a recipe file, with `--set`, or as a keyword in Python."""

from typing import Literal

from diffattn_settings.declaring import declared, setting
from diffattn_settings.values import Count, Fraction, NonNegative, Positive, PositiveInt, Prompt, Seed, SeqLen, Share

DEFAULT_PROMPT = (
    "Answer the question from the passages, in a few words. If they do not answer it, say: unanswerable"
    "\n\n{context}\n\nQuestion: {question}"
)
# The default of a setting that planning fills in, from the model, the hardware and the data. Code that trains always
# finds a value there, and the setting's type is that of the value.
AUTO = None


@declared
class RecipeSettings:
    trains: Literal["lora", "second-map", "attention", "full", "temperature"] = setting("lora", "What is trained.")
    load_in_4bit: bool = setting(False, "Hold the frozen weights in 4 bits, as NF4.")
    lora_rank: PositiveInt = setting(16, "The rank of the adapters.", flag=True)
    lora_scale: Positive = setting(2.0, "LoRA's alpha divided by `lora_rank`, or by that of the run to `--match`.")
    lora_dropout: Fraction = setting(0.0, "Dropout on the adapters' input.")
    lora_targets: Literal["all", "attention"] = setting("all", "Where adapters go. Experts allow only `attention`.")
    token_rows: list[Count] = setting(
        AUTO, "Tokens whose rows in the embedding and the head are trained. By default an untrained end of turn."
    )

    lr: Positive = setting(AUTO, "AdamW's peak learning rate. The default goes by recipe and model.", flag=True)
    lambda_lr: Positive = setting(AUTO, "The rate for λ and gain: 1e-2, or 1e-3 for `paper` and 3e-4 for `v2`.")
    equal_steps: bool = setting(AUTO, "Give a converted model and its control steps of the same size. On by default.")
    weight_decay: NonNegative = setting(0.0, "AdamW's weight decay. It spares λ, gain, norms and biases.")
    adam_beta2: Fraction = setting(0.999, "How slowly AdamW forgets the size of past gradients.")
    scheduler: Literal["cosine", "linear", "constant_with_warmup"] = setting("cosine", "How the rate falls.")
    warmup: Fraction = setting(0.05, "The share of the steps over which the rate rises.")
    max_grad_norm: Positive = setting(1.0, "Gradients are clipped to this norm.")
    kl_weight: NonNegative = setting(
        AUTO, "The weight of a KL term to the starting model: 0, or 1 for a new `paper` model.", flag=True
    )
    norm_ramp: Share = setting(0.3, "The share of the steps over which the norm of `paper` comes in.")
    epochs: Positive = setting(1.0, "Passes over the data, unless `max_steps` is given.")
    max_steps: PositiveInt = setting(AUTO, "Optimizer steps. By default `epochs`, or 100 on generated data.", flag=True)
    batch_size: PositiveInt = setting(AUTO, "Sequences in a step, on all devices: 1 to 8, by the data.", flag=True)
    seed: Seed = setting(0, "Seeds the adapters and the order of the data.", flag=True)

    seq_len: SeqLen = setting(
        AUTO, "The most tokens in a sequence. By default what the rows need, within context and memory.", flag=True
    )
    pack_len: SeqLen = setting(
        AUTO, "The length to which examples are packed and texts are cut: `seq_len` if given, or 128 to 2048."
    )
    pack: bool = setting(True, "Put several examples in one sequence. They do not see each other.")
    prompt: Prompt = setting(
        DEFAULT_PROMPT, "The prompt for question rows, with the slots `{context}` and `{question}`.", flag=True
    )
    distractors: Count = setting(0, "Hard passages to add to each question row; 3 with `--documents`.", flag=True)
    max_rows: PositiveInt | None = setting(None, "Read only this many rows from each source.")
    held_out_examples: Count = setting(
        64, "The most examples to hold out. Of `--eval-data`, this many or 1,000 are scored, whichever is more."
    )
    data_workers: PositiveInt | None = setting(
        None, "Processes that tokenize. By default one for each core, up to 16.", may_change=True
    )

    precision: Literal["fp32", "bf16", "fp16"] = setting(
        AUTO, "By default `bf16` on a GPU that has it, `fp16` on an older one, and `fp32` on a CPU."
    )
    micro_batch_size: PositiveInt = setting(
        AUTO, "Sequences that a device takes at once. By default as many as fit a GPU.", flag=True, may_change=True
    )
    gradient_checkpointing: bool = setting(
        AUTO, "Save memory by recomputing. On if one sequence needs it.", may_change=True
    )
    sync_each_batch: bool = setting(
        AUTO,
        "Exchange gradients after each micro-batch, which saves memory under FSDP2. On there, except with LoRA.",
        may_change=True,
    )
    attn_implementation: str | None = setting(
        AUTO, "The backend: FlashAttention if installed, else `packed_sdpa`, or `eager` where needed.", may_change=True
    )
    log_every: PositiveInt = setting(10, "Steps between log entries.", may_change=True)
    eval_every: PositiveInt = setting(200, "Steps between measurements of the held-out loss.", may_change=True)
    save_every: PositiveInt = setting(200, "Steps between checkpoints.", may_change=True)
    keep_checkpoints: PositiveInt = setting(2, "How many of the latest checkpoints to keep.", may_change=True)
    report_to: list[str] = setting([], "`Trainer`'s trackers, such as `wandb` or `tensorboard`.", may_change=True)
