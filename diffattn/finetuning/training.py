"""Sets up the model and the `Trainer` for a run, and trains."""

import logging
import os
import warnings
from functools import partial

from torch.utils.data import ConcatDataset
from transformers import PrinterCallback, TrainingArguments, set_seed

from diffattn.core.activity import doing
from diffattn.core.compat import attention_backend, enable_checkpointing, scattering_shards, use_one_gpu
from diffattn.data.packing import collate
from diffattn.devices.hardware import Hardware
from diffattn.devices.ranks import STEP_TIMEOUT
from diffattn.errors import OutOfMemory, TrainingError
from diffattn.finetuning.checkpoints import Checkpoints
from diffattn.finetuning.equal_steps import EqualSteps
from diffattn.finetuning.job import Job
from diffattn.finetuning.memory import cures
from diffattn.finetuning.monitoring import Progress, SaveOnSignal
from diffattn.finetuning.norm_ramp import NormRamp
from diffattn.finetuning.schedule import Schedule
from diffattn.finetuning.token_rows import TokenRows
from diffattn.finetuning.trainable import load_model, make_trainable
from diffattn.finetuning.trainer import DiffTrainer
from diffattn.finetuning.turn_end import save_turn_files
from diffattn.weights.loading import is_out_of_memory, watched
from diffattn.weights.recipe import Recipe

logger = logging.getLogger(__name__)


def training_arguments(recipe: Recipe, hardware: Hardware, checkpoints: Checkpoints) -> TrainingArguments:
    """They set up the launcher's sharding, so they must be made before the model is loaded."""
    if "ACCELERATE_MIXED_PRECISION" in os.environ:  # the launcher's choice would silently beat the recipe's
        os.environ["ACCELERATE_MIXED_PRECISION"] = "no" if recipe.precision == "fp32" else recipe.precision
    arguments = TrainingArguments(
        output_dir=str(checkpoints.folder),
        use_cpu=hardware.on_cpu,  # without it, CPU ranks would each train alone
        bf16=recipe.precision == "bf16",
        fp16=recipe.precision == "fp16",
        per_device_train_batch_size=recipe.micro_batch_size,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=recipe.passes(hardware.ranks),
        accelerator_config={"gradient_accumulation_kwargs": {"sync_each_batch": recipe.sync_each_batch}},
        learning_rate=recipe.lr,
        adam_beta2=recipe.adam_beta2,
        lr_scheduler_type=recipe.scheduler,
        max_grad_norm=recipe.max_grad_norm,
        seed=recipe.seed,
        train_sampling_strategy="sequential",  # the `Schedule` has shuffled the data
        logging_steps=recipe.log_every,
        logging_first_step=True,
        eval_strategy="steps",
        eval_steps=recipe.eval_every,
        save_steps=recipe.save_every,
        report_to=recipe.report_to or "none",
        disable_tqdm=True,
        remove_unused_columns=False,
        label_names=["labels"],
        dataloader_pin_memory=False,
        ddp_find_unused_parameters=False,
        ddp_broadcast_buffers=False,
        ddp_timeout=int(STEP_TIMEOUT.total_seconds()),
    )
    if arguments.n_gpu > 1:  # Trainer would fall back on DataParallel, and multiply the batch size
        logger.warning(
            "Using one of %d GPUs. Start with `accelerate launch` or `torchrun` to use all.", arguments.n_gpu
        )
        use_one_gpu(arguments)
    return arguments


def train(job: Job, checkpoints: Checkpoints) -> None:
    """Train from the run's latest checkpoint, if any, up to a checkpoint at the last step."""
    recipe = job.recipe
    arguments = training_arguments(recipe, job.hardware, checkpoints)
    vars(arguments).update(job.tracked.arguments)
    saved = checkpoints.whole()
    arguments.max_steps = recipe.max_steps
    arguments.warmup_steps = int(recipe.warmup * recipe.max_steps)
    arguments.eval_on_start = bool(job.held_out.packs) and not saved
    if not job.held_out.packs:
        arguments.eval_strategy = type(arguments.eval_strategy)("no")
    try:
        with job.tracked.apart(recipe.report_to), warnings.catch_warnings():
            with doing("loading the model"):
                trainer = _build_trainer(job, arguments, checkpoints)
            signals = SaveOnSignal(trainer.accelerator)
            trainer.add_callback(signals)
            warnings.filterwarnings("ignore", "Found unexpected adapter keys.*trainable_tokens")  # `TokenRows` has them
            with signals.listening(), scattering_shards(), doing("training", recipe.max_steps, " steps") as activity:
                trainer.add_callback(Progress(checkpoints.log, job.later_updates, activity))
                trainer.train(resume_from_checkpoint=str(saved[-1]) if saved else None)
        trainer.accelerator.free_memory()  # DeepSpeed would hold on to the model
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise OutOfMemory(f"Out of memory. {_memory_cure(job)}") from error
    if trainer.state.global_step < recipe.max_steps:
        raise TrainingError(
            f"Stopped at step {trainer.state.global_step} of {recipe.max_steps}, with a checkpoint. "
            "To go on, run the same command again."
        )


def _memory_cure(job: Job) -> str:
    harmless, others = cures(job.recipe, job.hardware, job.start)
    going_on = f"Try this, in order: {'; '.join(harmless)}. Then run the same command again. If that fails, start"
    return f"{going_on if harmless else 'Start'} again with --overwrite, and {', or '.join(others)}."


def _build_trainer(job: Job, arguments: TrainingArguments, checkpoints: Checkpoints) -> DiffTrainer:
    checkpoint, recipe, data = job.start, job.recipe, job.data
    load = partial(load_model, checkpoint, recipe, arguments.device, job.base_name)
    model = watched(load())
    if recipe.gradient_checkpointing:
        enable_checkpointing(model)
    set_seed(recipe.seed)
    model = make_trainable(model, checkpoint, recipe, job.match, job.hardware.sharding)
    if recipe.token_rows:
        TokenRows(checkpoint, recipe, next(reversed(checkpoints.whole()), None)).attach(model)
    # Under LoRA, the teacher is the model itself with its adapter off.
    needs_teacher = recipe.kl_weight and not recipe.method.is_lora
    teacher = load().requires_grad_(False).to(arguments.device) if needs_teacher else None
    places = recipe.passes(job.hardware.ranks) * recipe.micro_batch_size * job.hardware.ranks
    schedule = Schedule(data.train, data.index.weights, recipe.max_steps, recipe.batch_size, recipe.seed, places)
    trainer = DiffTrainer(
        recipe,
        checkpoints,
        teacher,
        partial(save_turn_files, model=checkpoint, end=data.index.end_token),
        model=model,
        args=arguments,
        train_dataset=schedule,
        eval_dataset=ConcatDataset(job.held_out.packs) if job.held_out.packs else None,  # type: ignore[arg-type]
        data_collator=partial(collate, flatten="flash" in attention_backend(model) and checkpoint.layout.family.packs),
    )
    trainer.remove_callback(PrinterCallback)
    if recipe.equal_steps:
        trainer.add_callback(EqualSteps(checkpoint))
    if checkpoint.ramps_norm:
        trainer.add_callback(NormRamp(trainer, trainer.mixes, recipe.norm_ramp * recipe.max_steps))
    for callback in job.callbacks:
        trainer.add_callback(callback)
    logger.info(
        f"Training {trainer.get_num_trainable_parameters():,} parameters for {recipe.max_steps} steps of "
        f"{recipe.batch_size} × {recipe.seq_len} tokens, in {recipe.precision} on "
        f"{arguments.world_size} × {arguments.device.type}."
    )
    return trainer
