"""What diffattn changes in Transformers' `Trainer`: the loss, the optimizer's groups, and safe checkpoints."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import send_to_device
from peft import PeftModel
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import Trainer

from diffattn.core.compat import TrainerHooks
from diffattn.core.families import diffllama_lambda, is_diffllama_attention
from diffattn.data.packing import IGNORED
from diffattn.errors import DivergedError, TrainingError
from diffattn.finetuning.checkpoints import Checkpoints
from diffattn.finetuning.objective import Teacher, final_states, summed_loss
from diffattn.finetuning.token_rows import ROWS_MODULE, TokenRows
from diffattn.modeling_diff.diff_mix import BLEND_NAME, Mix
from diffattn.weights.recipe import Recipe
from diffattn.weights.trained import is_small, trained_file
from diffattn.weights.training_log import LAMBDA_PREFIX

_MOST_OVERFLOWS = 20  # by then the loss scale has fallen below one
# fp16 skips each step whose gradient overflows. PyTorch's scale begins at 65,536 and halves, which would cost a short
# run its first steps, and a retrofit other ones than its control. So it begins low, and rises sooner.
_LOSS_SCALING = {"scale": 1024.0, "growth_interval": 200}


class DiffTrainer(TrainerHooks, Trainer):
    """A `Trainer` whose training data is a `Schedule`, which has already fixed the order of the sequences."""

    def __init__(
        self,
        recipe: Recipe,
        checkpoints: Checkpoints,
        teacher: Any | None,
        add_files: Callable[[Path], None],
        **arguments: Any,
    ) -> None:
        """`add_files` writes what else belongs in a checkpoint."""
        super().__init__(compute_metrics=_mean_over_tokens, **arguments)
        self.recipe = recipe
        self.checkpoints = checkpoints
        self.teacher = teacher
        self._add_files = add_files
        self._rows: TokenRows | None = getattr(self.model, ROWS_MODULE, None)
        self.model_accepts_loss_kwargs = True  # it then counts a step's supervised tokens, and does not scale the loss
        # PEFT keeps a frozen original beside each copy that it trains.
        self.mixes: list[Any] = [
            m for m in self.model.modules() if isinstance(m, Mix) and next(m.parameters()).requires_grad
        ]
        self._trained = {name for name, parameter in self.model.named_parameters() if parameter.requires_grad}
        self._lambdas: dict[int, Tensor] = {}
        for mix in self.mixes:  # read during the call, when sharded weights are whole and v2's λ has its tokens
            mix.register_forward_hook(self._note_lambda)
        for attention in filter(is_diffllama_attention, self.model.modules()):
            attention.register_forward_hook(self._note_lambda, prepend=True)
        self._fsdp_has_not_run: bool = self.is_fsdp_enabled
        self._step_loss: Any = 0.0
        self._overflows = 0  # in a row
        self._clock: tuple[int, float] | None = None
        if (scaler := self.accelerator.scaler) is not None:  # A checkpoint brings its own scale.
            scaler.load_state_dict(scaler.state_dict() | _LOSS_SCALING)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None:
            named = [(name, p) for name, p in self.model.named_parameters() if p.requires_grad]
            named.sort(key=lambda pair: pair[0] != f"{ROWS_MODULE}.embedding")  # a checkpoint has its state first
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
        total = summed_loss(self.model, inputs, model, self._ask_teacher(inputs), self.recipe.kl_weight)
        loss = total * self.accelerator.num_processes / num_items_in_batch  # ranks average their gradients
        self._step_loss += loss.detach()
        return loss

    @torch.no_grad()
    def _ask_teacher(self, inputs: dict[str, Tensor]) -> Teacher | None:
        if not self.recipe.kl_weight:
            return None
        if self._fsdp_has_not_run:  # its first pass notes what is trainable, and with the adapter off nothing is
            final_states(self.model.eval(), inputs)
            self._fsdp_has_not_run = False
        if self.teacher is not None:
            return Teacher(final_states(self.teacher.eval(), inputs), self.teacher.get_output_embeddings())
        with self.model.disable_adapter(), self._rows.off() if self._rows else nullcontext():
            hidden = final_states(self.model.eval(), inputs)
        self.model.train()
        return Teacher(hidden)

    @torch.no_grad()
    def prediction_step(
        self, model: Any, inputs: dict[str, Tensor], *args: Any, **kwargs: Any
    ) -> tuple[None, Tensor, Tensor]:
        """The summed loss and the token count of one sequence, in the places of logits and labels."""
        inputs = send_to_device(inputs, self.args.device)
        return None, summed_loss(self.model, inputs, model)[None], (inputs["labels"] != IGNORED).sum()[None]

    def check_update(self, norm: Any, save: Callable[[], None]) -> None:
        """Stop before an update that is not finite, and save the state as it was."""
        loss = self.accelerator.reduce(self._step_loss, "sum")
        self._step_loss = 0.0
        overflowed = norm is not None and not torch.isfinite(torch.as_tensor(_whole(norm)))
        self._overflows = self._overflows + 1 if overflowed else 0
        in_fp16 = self.recipe.precision == "fp16"  # whose loss scaling skips such an update, and lowers its scale
        if torch.isfinite(loss) and self._overflows < (_MOST_OVERFLOWS if in_fp16 else 1):
            if self._overflows >= self.recipe.max_steps:
                raise TrainingError(
                    "All the steps were skipped, since the scale of the loss was still too high for fp16. "
                    "Start again with --overwrite and more --max-steps, or with --set precision=fp32."
                )
            return
        if self.state.global_step and not self.is_deepspeed_enabled:  # DeepSpeed has updated already
            self.write_checkpoint(save, rotate=False)
        kept = self.checkpoints.whole()
        where = f"The state before it is in {kept[-1]}. " if kept else ""
        cure = "a lower --lr, or with --set precision=fp32" if in_fp16 else "a lower --lr"
        raise DivergedError(
            f"The loss or its gradient is not finite at step {self.state.global_step + 1}. "
            f"{where}Start again with --overwrite and {cure}."
        )

    # Logs

    @torch.no_grad()
    def _note_lambda(self, module: Any, args: tuple[Tensor, ...], output: Any) -> None:
        lam = module.lam(args[0]) if isinstance(module, Mix) else diffllama_lambda(module)
        self._lambdas[module.layer_idx] = lam.mean()

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        self._clock = self._clock or (self.state.global_step, time.perf_counter())
        return super().training_step(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._clock:
            step, started = self._clock
            self._clock = None
            tokens = float(self.train_dataset.lengths[step : self.state.global_step].sum())
            logs["tokens_per_second"] = tokens / (time.perf_counter() - started)
        if not math.isfinite(logs.get("grad_norm", 0)):  # of a step that loss scaling skipped; JSON cannot hold it
            del logs["grad_norm"]
        logs |= {f"{LAMBDA_PREFIX}{layer}": value.item() for layer, value in sorted(self._lambdas.items())}
        super().log(logs, *args, **kwargs)

    # Checkpoints

    def write_checkpoint(self, save: Callable[[], None], rotate: bool = True) -> None:
        self.args.output_dir = str(self.checkpoints.partial)  # only for now, since trackers keep their logs there too
        try:
            save()
        except (OSError, RuntimeError, SafetensorError) as error:  # each writer reports a full disk in its own way
            raise TrainingError(
                f"Cannot write a checkpoint in {self.checkpoints.folder}: {str(error).splitlines()[0]}. "
                "Earlier ones are intact. Free some space, and run the same command again."
            ) from error
        finally:
            self.args.output_dir = str(self.checkpoints.folder)
        self.accelerator.wait_for_everyone()
        if self.args.should_save:
            self.checkpoints.publish(self.state.global_step, self.recipe.keep_checkpoints if rotate else None)
        self.accelerator.wait_for_everyone()

    def save_model(self, output_dir: str, _internal_call: bool = False) -> None:
        """Gathers only what is trained, where `Trainer` would gather a sharded model whole."""
        tensors = self.model.state_dict(keep_vars=self.is_deepspeed_enabled)
        gather = _master_weight if self.is_deepspeed_enabled else _whole
        whole = ((name, gather(t)) for name, t in tensors.items() if name in self._trained or name.endswith(BLEND_NAME))
        # Every rank takes part in the gathering, and only the first keeps the result.
        state = {name: tensor.detach().cpu() for name, tensor in whole if self.args.should_save}
        if not self.args.should_save:
            return
        rows = [state.pop(name) for name in list(state) if name.startswith(f"{ROWS_MODULE}.")]
        if isinstance(self.model, PeftModel):
            self.model.save_pretrained(output_dir, state_dict=state, save_embedding_layers=False)
        else:  # not `save_pretrained`: it stops at a generation config that it dislikes, and renames experts
            Path(output_dir).mkdir(parents=True, exist_ok=True)
            save_file(state, Path(output_dir) / trained_file(self.recipe), metadata={"format": "pt"})
        if self._rows:
            self._rows.save(rows, Path(output_dir))
        self._add_files(Path(output_dir))


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _master_weight(tensor: Tensor) -> Tensor:
    """The fp32 values that DeepSpeed's optimizer holds for a parameter, which itself may be rounded."""
    from deepspeed.utils import safe_get_full_fp32_param

    return safe_get_full_fp32_param(tensor).clone() if tensor.requires_grad else tensor


def _mean_over_tokens(prediction: Any) -> dict[str, float]:
    return {"loss": float(prediction.predictions.sum() / prediction.label_ids.sum())}
