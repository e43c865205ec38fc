"""The capabilities of a device."""

from functools import cache

import torch
from torch import Tensor


def has_native_bfloat16(device: torch.device) -> bool:
    """Return whether `device` multiplies bfloat16 in hardware. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return has_onednn(device, torch.bfloat16)


def has_onednn(device: torch.device, dtype: torch.dtype = torch.float32) -> bool:
    """Return whether `device` is a CPU whose convolutions in `dtype` run in oneDNN."""
    if device.type != "cpu" or not (torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled):
        return False
    if dtype == torch.bfloat16:
        return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))
    return dtype == torch.float32


def prefers_onednn(device: torch.device) -> bool:
    """Return whether float32 products are faster in oneDNN. torch's default, MKL, uses slow kernels on AMD."""
    return has_onednn(device) and torch.cpu.get_capabilities().get("cpu_name", "").startswith("AMD")


def prefers_onednn_for(input: Tensor, weight: Tensor) -> bool:
    """`prefers_onednn` for one product. Without AVX-512, oneDNN is faster only if `weight` is the larger operand."""
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return prefers_onednn(input.device) and (has_avx512 or input.numel() <= weight.numel())


@cache
def retain_freed_memory() -> None:
    """Make glibc retain up to 60 MB of freed memory. Otherwise each pass page-faults its activations in again."""
    # glibc retains twice the size of the largest block that has been freed. This block is never written.
    torch.empty(30 << 20, dtype=torch.uint8, device="cpu")
