"""What diffattn changes in Transformers' `Trainer`: the loss, the optimizer's groups, and safe checkpoints."""

import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils.data import SequentialSampler
from transformers import Trainer

from diffattn.checkpoint.training_log import LAMBDA_PREFIX
from diffattn.data.packing import IGNORED
from diffattn.errors import TrainingError
from diffattn.finetune.recipe import Recipe
from diffattn.finetune.run_folder import RunFolder
from diffattn.finetune.trainable import is_small
from diffattn.modeling_diff.diff_mix import Mix


class DiffTrainer(Trainer):
    """For a model that went through `attach_objective`, and a `Schedule` as training data."""

    def __init__(self, recipe: Recipe, run: RunFolder, teacher: Any | None, **arguments: Any) -> None:
        super().__init__(compute_metrics=_mean_over_tokens, **arguments)
        self.recipe, self.run, self.teacher = recipe, run, teacher
        self.model_accepts_loss_kwargs = (
            True  # so that it counts a step's supervised tokens, and leaves the scaling to us
        )
        # PEFT keeps a frozen original beside each copy that it trains.
        self.mixes: list[Any] = [
            m for m in self.model.modules() if isinstance(m, Mix) and next(m.parameters()).requires_grad
        ]
        self._trained = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        self._lambdas: dict[int, Tensor] = {}
        for mix in self.mixes:  # read during the call, when sharded weights are whole and v2's λ has its tokens
            mix.register_forward_hook(self._note_lambda)
        self._fsdp_has_not_run: bool = self.is_fsdp_enabled
        self._step_loss: Any = 0.0
        self._clock: tuple[int, float] | None = None

    def _get_train_sampler(self, train_dataset: Any = None) -> SequentialSampler:
        return SequentialSampler(self.train_dataset)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            named = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
            decayed = set(self.get_decay_parameter_names(self.model))
            groups = [
                {
                    "params": [p for n, p in named if not is_small(n) and n in decayed],
                    "weight_decay": self.recipe.weight_decay,
                },
                {"params": [p for n, p in named if not is_small(n) and n not in decayed], "weight_decay": 0.0},
                {"params": [p for n, p in named if is_small(n)], "weight_decay": 0.0, "lr": self.recipe.lambda_lr},
            ]
            optimizer_class, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
            self.optimizer: Any = optimizer_class([group for group in groups if group["params"]], **options)
        return self.optimizer

    # The loss

    def compute_loss(
        self, model: Any, inputs: dict[str, Tensor], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        """This batch's part of the mean over all supervised tokens of the step, on all ranks."""
        total = model(**inputs, **self._teacher_outputs(inputs))["loss"]
        loss = total * self.accelerator.num_processes / num_items_in_batch  # ranks average their gradients
        self._step_loss += loss.detach()
        return loss

    @torch.no_grad()
    def _teacher_outputs(self, inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        if not self.recipe.kl_weight:
            return {}
        if self._fsdp_has_not_run:  # its first pass notes what is trainable, and with the adapter off nothing is
            self.model.eval()(**inputs, hidden_only=True)
            self._fsdp_has_not_run = False
        teacher = self.model if self.teacher is None else self.teacher
        with self.model.disable_adapter() if self.teacher is None else nullcontext():
            hidden = teacher.eval()(**inputs, hidden_only=True)["hidden"]
        self.model.train()
        return {"teacher_hidden": hidden} | ({} if self.teacher is None else {"teacher_head": teacher.lm_head.weight})

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any
    ) -> tuple[None, Tensor, Tensor]:
        """The summed loss and the token count of one sequence, in the places of logits and labels."""
        inputs = self._prepare_inputs(inputs)
        return None, model(**inputs)["loss"][None], (inputs["labels"] != IGNORED).sum()[None]

    def _clip_grad_norm(self, model: Any) -> Any:
        """Runs just before each update, which is the last moment to refuse a bad one."""
        norm = super()._clip_grad_norm(model)
        loss, self._step_loss = self.accelerator.reduce(self._step_loss, "sum"), 0.0
        if not torch.isfinite(loss) or (norm is not None and not torch.isfinite(torch.as_tensor(_whole(norm)))):
            if self.state.global_step and not self.is_deepspeed_enabled:  # DeepSpeed has updated already
                self._save_checkpoint(model, None, rotate=False)
            kept = self.run.checkpoints()
            raise TrainingError(
                f"The loss or its gradient is not finite at step {self.state.global_step + 1}. "
                + (f"The state before it is in {kept[-1]}. " if kept else "")
                + "Start again with --overwrite and a lower --lr."
            )
        return norm

    # Logs

    @torch.no_grad()
    def _note_lambda(self, mix: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        self._lambdas[mix.layer_idx] = mix.lam(args[0]).mean()

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._clock = self._clock or (self.state.global_step, time.perf_counter())
        return super().training_step(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._clock:
            (step, started), self._clock = self._clock, None
            sequences = slice(
                step * (self.recipe.batch_size or 1), self.state.global_step * (self.recipe.batch_size or 1)
            )
            logs["tokens_per_second"] = float(self.train_dataset.lengths[sequences].sum()) / (
                time.perf_counter() - started
            )
        logs |= {f"{LAMBDA_PREFIX}{layer}": value.item() for layer, value in sorted(self._lambdas.items())}
        super().log(logs, *args, **kwargs)

    # Checkpoints

    def _get_output_dir(self, trial: Any) -> str:
        return str(self.run.partial)

    def _save_checkpoint(self, model: Any, trial: Any, rotate: bool = True) -> None:
        try:
            super()._save_checkpoint(model, trial)
        except (OSError, RuntimeError, SafetensorError) as error:  # each writer reports a full disk in its own way
            raise TrainingError(
                f"Cannot write a checkpoint in {self.run.path}: {str(error).splitlines()[0]}. "
                f"Earlier ones are intact. Free some space, and {self.run.how_to_go_on}."
            ) from error
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self.run.publish(self.state.global_step, self.recipe.keep_checkpoints if rotate else None)
        self.accelerator.wait_for_everyone()

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        if self.is_deepspeed_enabled:
            super().save_model(output_dir, _internal_call)
        else:  # gathers only what is trained, where `Trainer` would gather a sharded model whole
            whole = ((name, _whole(t)) for name, t in self.model.state_dict().items() if self._is_saved(name))
            self._save(output_dir, {name: t.cpu() for name, t in whole if self.args.should_save})  # all ranks gather

    def _is_saved(self, name: str) -> bool:
        return name in self._trained or name.endswith(".norm_blend")

    def _save(self, output_dir: str, state_dict: dict[str, Tensor]) -> None:
        if not self.args.should_save:
            return
        state = {name: tensor for name, tensor in state_dict.items() if self._is_saved(name)}
        if isinstance(self.model, PeftModel):
            self.model.save_pretrained(output_dir, state_dict=state, save_embedding_layers=False)
        else:  # not `save_pretrained`: it stops at a generation config that it dislikes, and renames experts
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            save_file(state, Path(output_dir) / "model.safetensors", metadata={"format": "pt"})

    def _issue_warnings_after_load(self, load_result: Any) -> None:
        """Frozen tensors are missing from a checkpoint on purpose."""


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _mean_over_tokens(prediction: Any) -> dict[str, float]:
    return {"loss": float(prediction.predictions.sum() / prediction.label_ids.sum())}
