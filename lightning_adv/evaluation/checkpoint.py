"""Saving the progress of an evaluation, so that an interrupted run can resume."""

import hashlib
import io
import json
import time
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
lazy from torch.distributed.tensor import DTensor

from lightning_adv.evaluation.state import ChunkProgress, ChunkState
from lightning_adv.utils.io import PathLike, atomic_write, read_bytes, resolve_path

SAVE_INTERVAL_SECONDS = 20
_CHECKSUM_SIZE = hashlib.sha256().digest_size


def compute_model_digest(model: nn.Module) -> str:
    """Return a hash of the module tree, and of this rank's parameters and buffers."""
    structure = [(name, type(module).__qualname__, module.extra_repr()) for name, module in model.named_modules()]
    tensors = chain(model.parameters(), model.buffers())
    return _compute_digest(structure, (x.to_local() if isinstance(x, DTensor) else x for x in tensors))


class EvaluationCheckpoint:
    """A directory with one file per chunk, threat model and rank. All methods but `delete_files` are collective.

    A file's name is a hash of `settings`, the threat model and the examples. Its content starts with a SHA-256
    checksum, and includes the model's outputs on the clean and on randomly perturbed inputs. Those identify what
    `compute_model_digest` cannot: the code of `forward`, plain attributes, and the weights behind a function.
    """

    def __init__(self, directory: PathLike, settings: dict[str, Any]) -> None:
        self._directory = directory
        self._settings = settings
        self._filesystem, self._directory_name = resolve_path(directory)
        if self._filesystem.isfile(self._directory_name):
            raise ValueError(f"resume must be a directory, but {directory} is a file.")
        self._is_new_directory = not self._filesystem.exists(self._directory_name)
        self._filesystem.makedirs(self._directory_name, exist_ok=True)
        self._paths: list[str] = []
        self._probe = torch.empty(0)
        self._last_save_time = time.monotonic()

    def restore_progress(self, state: ChunkState, probe: Tensor) -> None:
        """Select the file of `state`, and load it if every rank has a valid file at the same stage.

        Args:
            state: The initial state of a chunk.
            probe: The summary of the model's outputs at seeded random inputs within the threat model.
        """
        description = [self._settings, state.threat.to_config(), len(self._paths), state.group.rank, state.group.size]
        examples = [tensor for bound in state.batches for tensor in (bound.x, bound.y)]
        digest = _compute_digest(description, [state.indices, state.classes, *examples])
        self._paths.append(f"{self._directory}/{digest}.pt")
        self._probe = torch.cat([state.clean_summary, probe])
        progress = self._load_progress(state)
        stage_counts = state.group.gather(None if progress is None else progress.stage_count)
        if progress is not None and len(set(stage_counts)) == 1:
            state.progress = progress

    def save_if_due(self, state: ChunkState) -> None:
        """Save `state` if the save interval has passed on rank 0."""
        if state.group.gather(time.monotonic() - self._last_save_time >= SAVE_INTERVAL_SECONDS)[0]:
            self.save_progress(state)

    def save_progress(self, state: ChunkState, include_examples: bool = True) -> None:
        """Save `state`. A finished chunk needs its adversarial examples only if they are used again."""
        progress = state.progress if include_examples else replace(state.progress, x_adv=[])
        buffer = io.BytesIO()
        torch.save(vars(progress) | {"probe": self._probe}, buffer)
        with atomic_write(self._paths[-1]) as file:
            file.write(hashlib.sha256(buffer.getbuffer()).digest())
            file.write(buffer.getbuffer())
        self._last_save_time = time.monotonic()

    def delete_files(self) -> None:
        """Delete this run's files, and the directory if this run created it and it is empty."""
        for path in self._paths:
            with suppress(FileNotFoundError):
                self._filesystem.rm_file(resolve_path(path)[1])
        if self._is_new_directory:
            with suppress(OSError):  # Another rank or run still has files there.
                self._filesystem.rmdir(self._directory_name)

    def _load_progress(self, state: ChunkState) -> ChunkProgress | None:
        path = self._paths[-1]
        try:
            content = read_bytes(path)
        except FileNotFoundError:
            return None
        payload = content[_CHECKSUM_SIZE:]
        if hashlib.sha256(payload).digest() != content[:_CHECKSUM_SIZE]:
            warnings.warn(f"The checksum of {path} does not match. Its examples are evaluated again.", stacklevel=2)
            return None
        stored = torch.load(io.BytesIO(payload), "cpu", weights_only=True)
        probe = stored.pop("probe")
        if probe.shape != self._probe.shape or not torch.allclose(probe, self._probe, 1e-5, 1e-6, equal_nan=True):
            return None
        progress = ChunkProgress(**stored)
        x_adv = [x.to(bound.x.device) for x, bound in zip(progress.x_adv, state.batches, strict=False)]
        return replace(progress, x_adv=x_adv or state.progress.x_adv)


def _compute_digest(description: Any, tensors: Iterable[Tensor]) -> str:
    digest = hashlib.blake2b(json.dumps(description).encode(), digest_size=16)
    for tensor in tensors:
        digest.update(f"{tensor.shape}{tensor.dtype}".encode())
        digest.update(tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
