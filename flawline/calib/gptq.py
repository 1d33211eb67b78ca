"""Rounding one layer's weights so that its output, rather than each weight, stays close to FP32's.

The weights are first refitted by ridge regression to the inputs that the quantized network delivers. They are then
rounded one column at a time, and each column's error is fed back into the remaining columns (Frantar et al., GPTQ).
The bias absorbs the mean error.
"""

from __future__ import annotations

import numpy as np

from flawline.graph.quantization import ConvParameters, compute_weight_scales, fake_quantize_weight

_DAMPING = 0.01  # fraction of the inputs' mean variance that is added to keep their covariance positive definite
_BLOCK_SIZE = 64


def fit_layer(
    weight: np.ndarray, patches: np.ndarray, targets: np.ndarray, sample_weights: np.ndarray, weight_max: int | None
) -> ConvParameters:
    """Fit a convolution that maps `patches` (N, kernel height, kernel width, channels) to `targets` (N, outputs).

    `weight` is the FP32 weight, and `sample_weights` sum to 1. With `weight_max` None, the result stays in float.
    """
    weight = weight.transpose(0, 2, 3, 1).reshape(len(weight), -1)
    inputs = patches.reshape(len(patches), -1)
    input_mean, target_mean = sample_weights @ inputs, sample_weights @ targets
    root_weights = np.sqrt(sample_weights)[:, None]
    inputs = inputs - input_mean
    inputs *= root_weights
    covariance = (inputs.T @ inputs).astype(np.float64)
    mean_variance = covariance.diagonal().mean() + 1e-8
    # The fewer samples per weight, the more it is regularized toward its FP32 value, to avoid overfitting.
    ridge = len(covariance) * (sample_weights @ sample_weights) + 1e-3
    gradient = inputs.T @ ((targets - target_mean) * root_weights - inputs @ weight.T)
    del inputs
    weight = weight + np.linalg.solve(_add_to_diagonal(covariance, ridge * mean_variance), gradient).T.astype("f4")
    scales = None
    if weight_max is not None:
        scales = compute_weight_scales(weight, weight_max)
        hessian = _add_to_diagonal(covariance, _DAMPING * mean_variance)
        weight = _round_with_feedback(weight, scales[:, 0], weight_max, hessian)
        scales = scales.reshape(-1, 1, 1, 1)
    bias = target_mean - weight @ input_mean
    weight = np.ascontiguousarray(weight.reshape(-1, *patches.shape[1:]).transpose(0, 3, 1, 2))
    return ConvParameters(weight, bias, scales)


def _add_to_diagonal(matrix: np.ndarray, value: float) -> np.ndarray:
    result = matrix.copy()
    result[np.diag_indices_from(result)] += value
    return result


def _round_with_feedback(weight: np.ndarray, scales: np.ndarray, weight_max: int, hessian: np.ndarray) -> np.ndarray:
    """GPTQ in its LDL form, which needs one Cholesky factorization and no inverse.

    Columns are rounded in descending order of input variance, so the most columns remain to absorb the largest errors.
    """
    order = np.argsort(hessian.diagonal(), kind="stable")
    factor = np.linalg.cholesky(hessian[np.ix_(order, order)])
    feedback = (factor / factor.diagonal()).T.astype(np.float32, order="C")
    columns = weight.T[order]
    errors = np.zeros_like(columns)
    for stop in range(len(columns), 0, -_BLOCK_SIZE):
        start = max(stop - _BLOCK_SIZE, 0)
        corrected = columns[start:stop] + feedback[start:stop, stop:] @ errors[stop:]
        for index in range(stop - 1, start - 1, -1):
            column = corrected[index - start] + feedback[index, index + 1 : stop] @ errors[index + 1 : stop]
            rounded = fake_quantize_weight(column, scales, weight_max)
            errors[index], columns[index] = columns[index] - rounded, rounded
    return np.ascontiguousarray(columns[np.argsort(order)].T)
