"""The training loop."""

import copy
import math
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from cfci_core.errors import CfciError
from cfci_core.models.device import autocast, select_memory_format
from cfci_core.train.cuda_graphs import CudaGraphRunner
from cfci_core.train.optimise import get_learning_rate, make_optimisers
from cfci_core.train.runtime import RuntimeConfig
from cfci_core.train.state import read_state, write_state
from cfci_core.train.task import Task

MAX_NONFINITE_STEPS = 25  # consecutive steps with non-finite gradients


class Step(NamedTuple):
    """One row of the training log. The field names are the columns of `log.csv`."""

    step: int
    seconds: float
    progress: float
    """The used fraction of the budget."""
    rate: float
    """The learning rate."""
    loss: float
    waited: float
    """Seconds of this step that were spent waiting for data."""


class Trainer:
    """Trains the network of a `Task`, with weight averaging, mixed precision and exact resumption.

    It uses the default process group if one is initialised.
    """

    def __init__(self, task: Task, runtime_config: RuntimeConfig) -> None:
        self.task, self.recipe, self.runtime_config = task, task.recipe, runtime_config
        self.is_distributed = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if self.is_distributed else 0
        self.process_count = distributed.get_world_size() if self.is_distributed else 1
        self.network = task.network
        self.network.to(runtime_config.device, memory_format=select_memory_format(runtime_config.device))  # type: ignore[call-overload]
        self.averaged_network = copy.deepcopy(self.network)
        """The moving average of the weights, which the model file stores."""
        self.optimisers = make_optimisers(self.network, self.recipe.optimiser)
        self._averaged_tensors, self._current_tensors = (
            [value for value in module.state_dict().values() if value.is_floating_point()]
            for module in (self.averaged_network, self.network)
        )
        self._parameters, self._buffers = list(self.network.parameters()), list(self.network.buffers())
        self._batch_norms = [
            module for module in self.network.modules() if isinstance(module, nn.BatchNorm3d)
        ]
        self._wrapped_network = DistributedDataParallel(self.network) if self.is_distributed else self.network
        self._set_precision(task.get_precision(runtime_config.device))
        self.log: list[Step] = []
        self.additional_fingerprints: list[str] = []
        """Fingerprints of patients outside the task's cases on whom earlier steps may have trained."""

    def _set_precision(self, precision: torch.dtype) -> None:
        self.precision = precision
        self.scaler = torch.GradScaler(self.runtime_config.device.type, enabled=precision == torch.float16)
        self._recompile_step()

    def _recompile_step(self) -> None:
        """Discard the compiled or captured step, which is valid for one precision and one BatchNorm mode."""
        self._loss_function: Callable[[Any], Tensor] = self._compute_eager_loss
        self._gradient_function: Callable[[Any], tuple[Tensor, Sequence[Tensor]]] = self._compute_gradients
        if self.runtime_config.is_compiled:
            torch.compiler.reset()
            self._loss_function = torch.compile(self._compute_eager_loss, dynamic=False)
            if (
                self.runtime_config.device.type == "cuda"
                and not self.is_distributed
                and self.precision != torch.float16
            ):
                self._gradient_function = CudaGraphRunner(self._compute_gradients)

    def _has_overflowed(self, loss: Tensor) -> bool:
        """Return whether `loss` is non-finite in any process.

        Loss scaling cannot correct a forward pass that exceeds the range of float16.
        """
        nonfinite_count = (~loss.detach().isfinite()).int()
        if self.is_distributed:
            distributed.all_reduce(nonfinite_count)
        return bool(nonfinite_count)

    def _restore_buffers(self, saved_buffers: Sequence[Tensor]) -> None:
        for buffer, saved_buffer in zip(self._buffers, saved_buffers, strict=True):
            buffer.copy_(saved_buffer)

    @property
    def progress(self) -> float:
        """The fraction of the budget that the logged steps have used, from 0 to 1."""
        return self.log[-1].progress if self.log else 0.0

    def compute_progress(self, step_count: int, seconds: float) -> float:
        """Return the fraction of the budget used after `step_count` steps and `seconds`, at most 1.

        In a distributed run, every process must call this method and receives the value of rank 0.
        """
        budget = self.recipe.budget
        epochs = step_count * self.task.batch_size * self.process_count / self.task.case_count
        usage = ((step_count, budget.steps), (epochs, budget.epochs), (seconds / 60, budget.minutes))
        progress = min(max(amount / limit for amount, limit in usage if limit), 1.0)
        if self.is_distributed:  # all processes must use one learning rate and stop at the same step
            broadcast_progress = torch.tensor(
                progress, dtype=torch.float64, device=self.runtime_config.device
            )
            distributed.broadcast(broadcast_progress, 0)
            progress = broadcast_progress.item()
        return progress

    def run(self, state_path: Path, on_step: Callable[[Step], None], on_save: Callable[[], None]) -> None:
        """Train until the budget is used.

        Args:
            state_path: The training state. It is loaded if it exists, and saved periodically and at the end.
            on_step: Called with the log row of each step.
            on_save: Called on rank 0 after each save.

        Raises:
            CfciError: The state cannot be resumed, or training diverges.
        """
        if state_path.exists():
            self.load(state_path)
        if self.progress >= 1:
            return
        last_save_time = request_time = time.monotonic()
        start_time = request_time - (self.log[-1].seconds if self.log else 0)
        for batch in self.task.build_loader(
            len(self.log), self.rank, self.process_count, self.runtime_config
        ):
            wait_seconds = time.monotonic() - request_time
            learning_rate = get_learning_rate(self.progress, self.recipe.optimiser)
            loss = self.train_step(batch, learning_rate)
            if self.runtime_config.is_compiled and not self.log:  # compilation must not use up the warm-up
                start_time = time.monotonic()
            step_count, seconds = len(self.log) + 1, time.monotonic() - start_time
            progress = self.compute_progress(step_count, seconds)
            self._update_average(progress)
            self.log.append(Step(step_count, seconds, progress, learning_rate, loss, wait_seconds))
            if step_count >= MAX_NONFINITE_STEPS and all(
                math.isnan(step.loss) for step in self.log[-MAX_NONFINITE_STEPS:]
            ):
                raise CfciError(
                    f"Training diverged: {MAX_NONFINITE_STEPS} steps in a row were not finite. "
                    f"Lower optimiser.rate (now {self.recipe.optimiser.rate:g})."
                )
            on_step(self.log[-1])
            is_save_due = (
                time.monotonic() - last_save_time >= self.runtime_config.save_interval_seconds
                and not math.isnan(loss)
            )
            if self.rank == 0 and (is_save_due or progress >= 1):
                self._save_state(state_path)
                on_save()
                last_save_time = time.monotonic()
            if progress >= 1:
                return
            request_time = time.monotonic()

    def _compute_eager_loss(self, batch: Any) -> Tensor:
        with autocast(self.runtime_config.device, self.precision):
            output = self.task.forward(self._wrapped_network, batch[0])
        return self.task.compute_loss(output, batch)

    def _compute_gradients(self, batch: Any) -> tuple[Tensor, Sequence[Tensor]]:
        """Run the forward and backward passes, switching from float16 to float32 after an overflow.

        Returns:
            The loss, or NaN if a gradient is not finite; and the network's buffers from before the forward
            pass.
        """
        saved_buffers = [buffer.clone() for buffer in self._buffers]
        loss = self._loss_function(batch)
        if self.precision == torch.float16 and self._has_overflowed(loss):
            self._restore_buffers(saved_buffers)
            self._set_precision(torch.float32)
            loss = self._loss_function(batch)
        self.network.zero_grad()
        self.scaler.scale(loss).backward()
        for optimiser in self.optimisers:
            self.scaler.unscale_(optimiser)
        gradient_norm = nn.utils.clip_grad_norm_(self._parameters, self.recipe.optimiser.clip or math.inf)
        return loss.detach().masked_fill(~gradient_norm.isfinite(), math.nan), saved_buffers

    def train_step(self, batch: Any, learning_rate: float) -> float:
        """Take one optimiser step on `batch` at `learning_rate`, and return the loss.

        A step with non-finite gradients changes no weight or buffer, and returns NaN.
        """
        batch = batch._make(tensor.to(self.runtime_config.device, non_blocking=True) for tensor in batch)
        torch.manual_seed(hash((self.recipe.seed, self.rank, len(self.log))))  # for dropout
        update_statistics = self.progress <= 1 - self.recipe.optimiser.fixed_norms
        if outdated_norms := [norm for norm in self._batch_norms if norm.training != update_statistics]:
            for norm in outdated_norms:
                norm.train(update_statistics)
            self._recompile_step()
        loss, saved_buffers = self._gradient_function(batch)
        if math.isnan(loss_value := loss.item()):
            self._restore_buffers(saved_buffers)
        else:
            for optimiser in self.optimisers:
                for group in optimiser.param_groups:
                    group["lr"] = learning_rate
                optimiser.step()
        self.scaler.update()
        return loss_value

    @torch.no_grad()
    def _update_average(self, progress: float) -> None:
        """Update the moving average of the weights for a step that ends at `progress`."""
        window = self.recipe.optimiser.average * progress
        torch._foreach_lerp_(
            self._averaged_tensors,
            self._current_tensors,
            min((progress - self.progress) / window, 1) if window else 1.0,
        )

    def _get_identity(self) -> dict[str, object]:
        return self.task.get_identity() | {"number of processes": self.process_count}

    def _save_state(self, path: Path) -> None:
        state = {
            "identity": self._get_identity(),
            "network": self.network.state_dict(),
            "averaged": self.averaged_network.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.optimisers],
            "scaler": self.scaler.state_dict(),
            "log": torch.tensor(self.log, dtype=torch.float64),
            "also_seen": self.additional_fingerprints,
        }
        write_state(path, state)

    def load(self, path: Path) -> None:
        """Restore the network, the optimisers and the log from the training state at `path`.

        Raises:
            CfciError: The file is unreadable, or belongs to a run with different settings or cases.
        """
        state = self.task.upgrade_state(read_state(path))
        saved_identity = state["identity"]
        if changed_keys := [
            key for key, value in self._get_identity().items() if saved_identity.get(key) != value
        ]:
            raise CfciError(
                f"{path.parent} holds a run with other settings ({', '.join(changed_keys)}). "
                f"Give the same ones to resume it, or choose another output folder."
            )
        self.network.load_state_dict(state["network"])
        self.averaged_network.load_state_dict(state["averaged"])
        for optimiser, optimiser_state in zip(self.optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(optimiser_state)
        if state["scaler"]:
            self.scaler.load_state_dict(state["scaler"])
        elif self.precision == torch.float16:  # the run had switched from float16, or never used it
            self._set_precision(torch.float32)
        self.additional_fingerprints = state["also_seen"]
        self.log = [Step(int(step), *other_fields) for step, *other_fields in state["log"].tolist()]
