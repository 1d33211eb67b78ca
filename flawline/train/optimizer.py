"""The optimizer (Muon for convolutions, AdamW for other parameters), its schedule, loss scaling and the model EMA.

All state is allocated at construction and updated in place, and every value that changes between steps is a tensor on
the device, so that a CUDA graph can replay an update. `is_finite`, a 0-dimensional boolean, is False for a skipped one.
"""

from __future__ import annotations

import copy
import itertools
from collections import defaultdict
from typing import Any, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from flawline.model.network import Network

_WARMUP_FRACTION = 0.03  # of the run
_MIN_LR_MULTIPLIER = 0.02
_EMA_WINDOW_FRACTION = 0.05  # the EMA's window, as a fraction of the steps so far
_MUON_MOMENTUM = 0.9
_INITIAL_LOSS_SCALE = 1024.0
_LOSS_SCALE_GROWTH_INTERVAL = 2000  # finite steps


def get_lr_multiplier(progress: float) -> float:
    """Return the learning rate relative to its peak at `progress` (0 to 1): linear warmup, then linear decay."""
    return max(_MIN_LR_MULTIPLIER, min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION)))


class Optimizer:
    """Muon for ungrouped convolutions followed by BatchNorm, and AdamW for the other trainable parameters.

    Muon is Nesterov momentum with each layer's update orthogonalized (Jordan et al., 2024). Its updates are scaled to
    AdamW's RMS (Liu et al., 2025), so both use one learning rate. `torch.optim.Muon` does not accept convolution
    weights. The `grad` of each of `weights` is a view of the vector `gradients`. `network` must be channels-last.
    """

    def __init__(self, network: nn.Module, weight_decay: float, muon_dtype: torch.dtype) -> None:
        convolutions = (layer for layer in network.modules() if isinstance(layer, nn.Conv2d))
        candidates = (layer.weight for layer in convolutions if layer.bias is None and layer.groups == 1)
        muon_state: dict[Tensor, dict[str, Tensor]] = {weight: {} for weight in candidates if weight.requires_grad}
        weights_by_shape = defaultdict(list)
        for weight in muon_state:
            weights_by_shape[weight.shape].append(weight)
        self._weight_decay, self._muon_dtype = weight_decay, muon_dtype
        self._shape_groups = list(weights_by_shape.values())
        self._muon_weights = list(itertools.chain(*self._shape_groups))
        self._adamw_weights: list[Tensor] = [
            weight for weight in network.parameters() if weight.requires_grad and weight not in muon_state
        ]
        self.weights = [*self._muon_weights, *self._adamw_weights]
        self.gradients = self.weights[0].new_zeros(sum(weight.numel() for weight in self.weights))
        self.gradient_views = _split_like(self.gradients, self.weights)
        for weight, gradient in zip(self.weights, self.gradient_views):
            weight.grad = gradient

        self._velocities = self.gradients.new_zeros(sum(weight.numel() for weight in self._muon_weights))
        for weight, velocity in zip(self._muon_weights, _split_like(self._velocities, self._muon_weights)):
            muon_state[weight]["velocity"] = velocity.permute(0, 2, 3, 1).view(len(weight), -1)
        self._muon_state = list(muon_state.values())
        self._adamw_state = [
            {"exp_avg": torch.zeros_like(weight), "exp_avg_sq": torch.zeros_like(weight), "step": weight.new_zeros(())}
            for weight in self._adamw_weights
        ]

    @torch.no_grad()
    def step(self, lr: Tensor, is_finite: Tensor) -> None:
        """Update `weights` from `gradients`, which must be finite even if the update is skipped."""
        self._step_muon(lr * is_finite, (1 - _MUON_MOMENTUM) * is_finite)
        adamw(
            self._adamw_weights,
            self.gradient_views[len(self._muon_weights) :],
            exp_avgs=[state["exp_avg"] for state in self._adamw_state],
            exp_avg_sqs=[state["exp_avg_sq"] for state in self._adamw_state],
            max_exp_avg_sqs=[],
            state_steps=[state["step"] for state in self._adamw_state],
            fused=True,
            found_inf=(~is_finite).float(),
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=lr,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )

    def _step_muon(self, lr: Tensor, gradient_weight: Tensor) -> None:
        gradients = self.gradients[: len(self._velocities)]
        updates = gradients.lerp(self._velocities.lerp_(gradients, gradient_weight), _MUON_MOMENTUM)
        group_sizes = [len(weights) * weights[0].numel() for weights in self._shape_groups]
        for weights, group_updates in zip(self._shape_groups, updates.split(group_sizes)):
            matrices = group_updates.view(len(weights), len(weights[0]), -1)  # one row for each filter
            matrices.copy_(orthogonalize_matrices(matrices.to(self._muon_dtype)))
            matrices.mul_(0.2 * max(matrices.shape[1:]) ** 0.5)
        torch._foreach_mul_(self._muon_weights, 1 - lr * self._weight_decay)
        torch._foreach_sub_(self._muon_weights, _split_like(updates.mul_(lr), self._muon_weights))

    def get_state_tensors(self) -> dict[str, list[Tensor]]:
        """Return the state by kind, without the weights."""
        adamw_tensors = {key: [state[key] for state in self._adamw_state] for key in self._adamw_state[0]}
        return {"velocity": [self._velocities], **adamw_tensors}

    def state_dict(self) -> list[dict[str, Any]]:
        """Return the state of Muon and of AdamW, each in the format of `torch.optim.Optimizer`."""
        return [{"state": dict(enumerate(states))} for states in (self._muon_state, self._adamw_state)]

    def load_state_dict(self, state_dicts: list[dict[str, Any]]) -> None:
        for states, state_dict in zip((self._muon_state, self._adamw_state), state_dicts):
            for index, stored_state in state_dict["state"].items():
                for key, tensor in states[index].items():
                    tensor.copy_(stored_state[key])


def _split_like(vector: Tensor, weights: Sequence[Tensor]) -> list[Tensor]:
    """Return consecutive views of `vector` with the shapes and strides of `weights`."""
    chunks = vector.split([weight.numel() for weight in weights])
    return [chunk.as_strided(weight.shape, weight.stride()) for chunk, weight in zip(chunks, weights)]


def orthogonalize_matrices(matrices: Tensor) -> Tensor:
    """Move the singular values of (N, rows, columns) `matrices` toward 1 with five Newton-Schulz iterations."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    # An iteration multiplies x by a polynomial of its Gram matrix. For a wide x it is cheaper to combine several such
    # factors first, but rounding errors grow with their number: bfloat16 is too coarse, and 3 is safe with TF32.
    is_combined = x.dtype == torch.float32 and x.shape[2] >= 2 * x.shape[1]
    for iteration_count in (2, 3) if is_combined else (1,) * 5:
        gram = x @ x.mT
        factor = product = _compute_factor(gram)
        for _ in range(iteration_count - 1):
            gram = factor @ gram @ factor
            factor = _compute_factor(gram)
            product = factor @ product
        x = product @ x
    return x.mT if is_tall else x


def _compute_factor(gram: Tensor) -> Tensor:
    factor = torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315)
    factor.diagonal(dim1=1, dim2=2).add_(3.4445)
    return factor


class LossScaler:
    """Dynamic loss scaling, which keeps float16 gradients from underflowing. For other dtypes the scale stays 1."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._is_enabled = dtype == torch.float16
        self.scale = torch.full((), _INITIAL_LOSS_SCALE if self._is_enabled else 1.0, device=device)
        self.finite_step_count = torch.zeros((), dtype=torch.int32, device=device)

    def update(self, is_finite: Tensor) -> None:
        if self._is_enabled:
            found_inf = (~is_finite).float()
            torch._amp_update_scale_(self.scale, self.finite_step_count, found_inf, 2, 0.5, _LOSS_SCALE_GROWTH_INTERVAL)

    def state_dict(self) -> dict[str, Any]:
        """The keys are those of `torch.amp.GradScaler`."""
        return {"scale": float(self.scale), "_growth_tracker": int(self.finite_step_count)} if self._is_enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state and self._is_enabled:
            self.scale.fill_(state["scale"])
            self.finite_step_count.fill_(state["_growth_tracker"])


class ModelEMA:
    """An exponential moving average of a network. Its window grows with the step count, so it suits any run length."""

    def __init__(self, network: Network) -> None:
        self.network = copy.deepcopy(network).eval().requires_grad_(False)
        self.tensors, self._model_tensors = (
            [tensor for tensor in source_network.state_dict().values() if tensor.is_floating_point()]
            for source_network in (self.network, network)
        )
        self.update_count = self.tensors[0].new_zeros((), dtype=torch.long)

    def update(self, is_finite: Tensor) -> None:
        self.update_count += is_finite
        # _foreach_lerp_ would launch one kernel for each tensor, given a weight on the device.
        differences = torch._foreach_sub(self._model_tensors, self.tensors)
        torch._foreach_mul_(differences, is_finite / (1 + _EMA_WINDOW_FRACTION * self.update_count))
        torch._foreach_add_(self.tensors, differences)
