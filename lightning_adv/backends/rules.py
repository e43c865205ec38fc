"""The rules that decide which backends an attack may use. They use no timings, so that runs are reproducible."""

import math
from typing import NamedTuple

import torch

from lightning_adv.adapters.bound_batch import BoundBatch
from lightning_adv.backends import hardware
from lightning_adv.backends.base import BackendConfig, Precision
from lightning_adv.backends.loss_scaling import get_autocast_dtype
from lightning_adv.backends.profile import GraphProfile
from lightning_adv.threats import NormBallRegion
from lightning_adv.threats.region import compute_row_norms
from lightning_adv.utils.torch_compat import is_compiled

AUTO_DEVICE_TYPES = frozenset({"cpu"})
"""The device types on which `"auto"` selects anything but eager: those on which the backends have been run."""

# The casts and dispatch of fusion cost each layer as much as this many multiply-adds save, and each pass as much as
# three more layers. A pass without a gradient saves half as much.
MIN_MULTIPLY_ADDS_PER_LAYER = 3_000_000
_MAX_ACTIVATIONS_PER_SPLIT = 12_000_000
# bfloat16 rounds a value by about 2^-9 of its magnitude, which may be at most this fraction of the radius.
_MAX_ROUNDING_FRACTION = 0.25
# The time to compile a step, and the least that it saves in each pass, as measured on one CPU thread.
_COMPILE_SECONDS = 15
_COMPILE_SECONDS_PER_LAYER = 2
_SAVED_SECONDS_PER_LAYER = 20e-6


class Workload(NamedTuple):
    """The work that a run will give a backend.

    Attributes:
        profile: One forward pass of the model.
        batch_size: The number of examples in a pass.
        pass_count: The expected number of passes in the whole run.
        with_gradient: Whether each forward pass is followed by a backward pass.
    """

    profile: GraphProfile
    batch_size: int
    pass_count: float
    with_gradient: bool


Candidates = dict[BackendConfig, str | None]
"""Backends in order of preference, each with the reason for which the rules exclude it, or `None`."""


def find_eager_reason(bound: BoundBatch) -> str | None:
    """Return the reason for which `"auto"` runs this model unchanged, if there is one."""
    if bound.x.device.type not in AUTO_DEVICE_TYPES:
        return f"no other backend has been verified on {bound.x.device.type}; backend='compile' selects one"
    if not bound.info.supports_any_batch_size:
        return "the model supports only one batch size"
    if any(map(is_compiled, bound.adapter.model.modules())):
        return "the model is compiled already"
    if _has_own_precision(bound):
        return "the model's weights or inputs are not in float32"
    return None


def list_compiled_candidates(bound: BoundBatch, precision: Precision) -> Candidates:
    """Return the compiled backends: in bfloat16 if `precision` allows it, then in the model's own precision."""
    info = bound.info
    repairs_gradient = bound.bpda or info.restores_graph or info.needs_gradient_repair or info.calls_autograd
    if repairs_gradient or info.draws_random_numbers or info.output_kind != "logits":
        reason = "recovering this model's logits or gradient, or seeding its randomness, cannot be compiled"
        return {BackendConfig("compile"): reason}
    candidates: Candidates = {}
    is_float32 = get_autocast_dtype(bound.x.device) is None and not _has_own_precision(bound)
    if precision == "auto" and is_float32 and bound.info.supports_any_batch_size:
        candidates[BackendConfig("compile", torch.bfloat16)] = _find_bfloat16_objection(bound)
    return candidates | {BackendConfig("compile"): None}


def list_auto_candidates(bound: BoundBatch, workload: Workload) -> Candidates:
    """Return the backends that `"auto"` tries before eager, on a model without a `find_eager_reason`."""
    device = bound.x.device
    candidates = list_compiled_candidates(bound, "auto") if repays_compilation(workload, device) else {}
    if reason := find_fusion_objection(workload):
        return candidates | {BackendConfig("fusion"): reason}
    if (autocast_dtype := get_autocast_dtype(device)) is not None:
        return candidates | {BackendConfig("fusion", autocast_dtype): None}
    reason = _find_bfloat16_objection(bound)
    if device.type == "cpu":
        candidates[BackendConfig("fusion", torch.bfloat16, int8_gradients=True)] = reason
    candidates[BackendConfig("fusion", torch.bfloat16)] = reason
    candidates[BackendConfig("fusion", torch.float32)] = find_float32_objection(workload.profile, device)
    return candidates


def repays_compilation(workload: Workload, device: torch.device) -> bool:
    """Return whether compiling is expected to save more than twice the time that it takes."""
    # On a CPU, compiling saves only the dispatch overhead, and fusion is faster wherever it applies.
    if not workload.with_gradient or (device.type == "cpu" and not find_fusion_objection(workload)):
        return False
    layer_count = workload.profile.layer_count
    saved_seconds = workload.pass_count * layer_count * _SAVED_SECONDS_PER_LAYER
    # A run without a limit may be stopped at any time.
    return 2 * (_COMPILE_SECONDS + _COMPILE_SECONDS_PER_LAYER * layer_count) < saved_seconds < math.inf


def find_fusion_objection(workload: Workload) -> str | None:
    """Return the reason for which fusion would cost more than it saves, if there is one."""
    profile = workload.profile
    threshold = MIN_MULTIPLY_ADDS_PER_LAYER * (1 if workload.with_gradient else 2) * (profile.layer_count + 3)
    if profile.multiply_adds * workload.batch_size <= threshold:
        return f"{profile.multiply_adds / 1e6:.2g}M multiply-adds per example is below the fusion threshold"
    return None


def find_float32_objection(profile: GraphProfile, device: torch.device) -> str | None:
    """Return the reason for which fusion in float32 would gain nothing, if there is one."""
    if not profile.convolution_count and not hardware.prefers_onednn(device):
        return "the model has no convolutions to fuse in float32"
    return None


def count_splits(profile: GraphProfile, batch_size: int, device: torch.device) -> int:
    """Return the number of parts in which fusion attacks a batch, so that a CPU reuses its memory."""
    if device.type != "cpu":
        return 1
    # Each part reads all weights again, which has to remain a small fraction of its work.
    limit = max(_MAX_ACTIVATIONS_PER_SPLIT, 32 * profile.weight_count)
    return max(math.ceil(profile.activation_count * batch_size / limit), 1)


def exceeds_rounding_limit(bound: BoundBatch) -> bool:
    """Return whether rounding the input to bfloat16 would change it by a large fraction of the radius."""
    regions = [region for region in bound.region.members if isinstance(region, NormBallRegion)]
    for region in regions:
        magnitude = region.center.abs() if region.scale is None else region.center.abs() * region.scale
        if region.radius[0].numel() == 1:
            magnitude = compute_row_norms(magnitude, region.order).view(-1, *region.radius.shape[1:])
        # A feature with radius 0 has no step to lose.
        if ((magnitude * 2**-9 > region.radius * _MAX_ROUNDING_FRACTION) & (region.radius > 0)).any():
            return True
    return False


def _has_own_precision(bound: BoundBatch) -> bool:
    weights = bound.adapter.model.parameters()
    if any(weight.is_floating_point() and weight.dtype != torch.float32 for weight in weights):
        return True
    return get_autocast_dtype(bound.x.device) is None and {bound.x.dtype, bound.input_dtype} - {None} != {torch.float32}


def _find_bfloat16_objection(bound: BoundBatch) -> str | None:
    if not hardware.has_native_bfloat16(bound.x.device):
        return "the device has no native bfloat16"
    return "bfloat16 is too coarse for this radius" if exceeds_rounding_limit(bound) else None
