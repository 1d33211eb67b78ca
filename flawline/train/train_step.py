"""One optimization step, and the optimizer, EMA and loss scaler state that it updates.

A step only queues work on the device: it reads no value back, and no shape in it depends on one. Its loss, and whether
it was skipped, reach the host through `collect_losses`.
"""

from __future__ import annotations

import logging
from collections import deque
from typing import Any

import torch
from torch import Tensor, nn

from flawline.core.errors import FlawlineError
from flawline.model.network import Network, normalize_images
from flawline.train.config import TrainingConfig
from flawline.train.dataloader import Batch
from flawline.train.distributed import DistributedContext
from flawline.train.loss import compute_detection_loss
from flawline.train.optimizer import LossScaler, ModelEMA, Optimizer
from flawline.train.step_graph import StepGraph

logger = logging.getLogger(__name__)

_BATCH_NORM_MOMENTUM = 0.1  # the statistics must track fast-changing weights; the EMA smooths them
_MAX_GRADIENT_NORM = 10.0
_MAX_SKIPPED_STEPS = 20  # consecutive; float16 skips a few at the start, while its loss scale is calibrated


class TrainStep:
    """Trains `network` in place. `ema.network` is the one to validate and save."""

    def __init__(self, network: Network, config: TrainingConfig, context: DistributedContext) -> None:
        if context.world_size > 1:
            weights = {name: tensor.cpu() for name, tensor in network.state_dict().items()}
            network.load_state_dict(context.broadcast_object(weights))
            context.wait_for_all_ranks()
        self.network = network.to(context.device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
        for layer in network.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.momentum = _BATCH_NORM_MOMENTUM
            elif isinstance(layer, nn.SiLU):
                layer.inplace = False  # its gradient needs its input, which autograd would otherwise copy
        self.config, self.context = config, context
        self.step_count = self._skipped_step_count = 0  # of the collected steps
        self.ema = ModelEMA(network)
        muon_dtype = torch.bfloat16 if context.dtype == torch.bfloat16 else torch.float32
        self._optimizer = Optimizer(network, config.weight_decay, muon_dtype)
        self._scaler = LossScaler(context.device, context.dtype)
        self._statistics, self._ema_statistics = (
            [buffer.view(-1) for buffer in source_network.buffers() if buffer.is_floating_point()]
            for source_network in (network, self.ema.network)
        )
        self._lr = torch.zeros((), device=context.device)
        self._result = torch.zeros(4, device=context.device)  # the three loss terms and 1; all 0 for a skipped step
        self._pending_results: deque[tuple[Tensor, torch.cuda.Event | None]] = deque()
        self.graph = StepGraph(context, self.get_state_tensors(), context.device.type == "cuda" and config.cuda_graph)

    def step(self, batch: Batch, lr: float) -> None:
        """Queue one step on `batch`. It is skipped if its gradient is not finite."""
        self._lr.fill_(lr)
        self.graph.run(self.update_state, batch.to(self.context.device), self.network.training)
        result = self._result.to("cpu", non_blocking=True, copy=True)
        event = torch.cuda.current_stream().record_event() if self._result.is_cuda else None
        self._pending_results.append((result, event))

    def update_state(self, batch: Batch) -> Tensor:
        """Run forward pass, loss, backward pass, optimizer and EMA on the device. Return False for a skipped step."""
        optimizer, scaler = self._optimizer, self._scaler
        loss_terms = self._compute_loss(batch)
        gradients = torch.autograd.grad(loss_terms.sum() * scaler.scale, optimizer.weights)
        with torch.no_grad():
            torch._foreach_copy_(optimizer.gradient_views, gradients)
            self.context.average_tensor(optimizer.gradients)  # so every rank skips the same steps
            norm = optimizer.gradients.div_(scaler.scale).square().sum().sqrt()
            is_finite = norm.isfinite()
            optimizer.gradients.mul_((_MAX_GRADIENT_NORM / (norm + 1e-6)).clamp(max=1)).masked_fill_(~is_finite, 0)
            optimizer.step(self._lr, is_finite)
            scaler.update(is_finite)
            self._reconcile_statistics()
            self.ema.update(is_finite)
            self._result.copy_(nn.functional.pad(loss_terms, (0, 1), value=1).where(is_finite, 0))
        return is_finite

    def _compute_loss(self, batch: Batch) -> Tensor:
        with self.context.autocast():
            head_output = self.network(normalize_images(batch.images))
        return compute_detection_loss(head_output, batch, self.config)

    def _reconcile_statistics(self) -> None:
        """Replace BatchNorm statistics that the forward pass made non-finite by the EMA's, and average the ranks'."""
        statistics = torch.cat(self._statistics)
        statistics = statistics.where(statistics.isfinite(), torch.cat(self._ema_statistics))
        self.context.average_tensor(statistics)
        torch._foreach_copy_(self._statistics, statistics.split([len(buffer) for buffer in self._statistics]))

    def get_state_tensors(self) -> dict[str, list[Tensor]]:
        """Return every tensor that `update_state` modifies and that outlives it, by kind."""
        return {
            "loss": [self._result],
            "gradients": [self._optimizer.gradients],
            "weights": self._optimizer.weights,
            **self._optimizer.get_state_tensors(),
            "BatchNorm statistics": self._statistics,
            "BatchNorm counters": [buffer for buffer in self.network.buffers() if not buffer.is_floating_point()],
            "EMA": self.ema.tensors,
            "step counters": [self.ema.update_count, self._scaler.finite_step_count, self._scaler.scale],
        }

    def collect_losses(self, wait: bool = True) -> list[list[float]]:
        """Return the loss terms of the steps since the last call, without those skipped. Raises if too many were.

        Without `wait`, a GPU's latest step is left for the next call, so the GPU stays busy while the host continues.
        """
        losses = []
        while len(self._pending_results) > (self._result.is_cuda and not wait):
            result, event = self._pending_results.popleft()
            if event is not None:
                event.synchronize()
            *loss_terms, is_finite = result.tolist()
            if is_finite:
                self.step_count, self._skipped_step_count = self.step_count + 1, 0
                losses.append(loss_terms)
            else:
                self._record_skipped_step()
        return losses

    def close(self) -> None:
        self.graph.release()

    def freeze_batch_norm(self) -> None:
        """Stop updating BatchNorm's running statistics, and normalize with them."""
        self.network.eval()

    def _record_skipped_step(self) -> None:
        self._skipped_step_count += 1
        if self._skipped_step_count >= _MAX_SKIPPED_STEPS:
            self._raise_divergence_error()
        logger.warning("Skipped a step after step %d: its loss or gradient was NaN or infinite", self.step_count)

    def raise_if_diverged(self) -> None:
        """Raise if most steps were skipped. A short run can end before _MAX_SKIPPED_STEPS is reached."""
        if self._skipped_step_count > self.step_count:
            self._raise_divergence_error()

    def _raise_divergence_error(self) -> None:
        raise FlawlineError(
            f"The loss was NaN or infinite {self._skipped_step_count} times in a row", "Lower lr, or set amp=off."
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the state without the EMA weights, which the checkpoint stores as its `weights`."""
        weights = dict(self.network.state_dict())
        return {
            "steps": int(self.ema.update_count),
            "weights": weights,
            "optimisers": self._optimizer.state_dict(),
            "scaler": self._scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restore the state. `self` must have been constructed from the same checkpoint's network."""
        self.step_count = state["steps"]
        self.network.load_state_dict(state["weights"])
        self.ema.update_count.fill_(self.step_count)
        self._optimizer.load_state_dict(state["optimisers"])
        self._scaler.load_state_dict(state["scaler"])
