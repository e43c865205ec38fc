import random

import numpy as np
import pytest
import torch

from lightning_adv.callbacks import AdversarialTraining
from lightning_adv.utils import batches
from tests.callbacks.module_patterns import IMAGE_SHAPE, PATTERNS, UNSUPPORTED, set_random_states
from tests.helpers import build_trainer

BATCH_COUNT = 2


def build_problem(name, seed=0):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    module = PATTERNS[name]()
    labels = torch.tensor([0, 1, 1, 0, 1, 0])
    return module, [module.pack_batch(0.2 + 0.6 * torch.rand(6, *IMAGE_SHAPE), labels) for _ in range(BATCH_COUNT)]


@torch.no_grad()
def compute_loss_range(module, batch, batch_index, random_states):
    """Return the step's loss on the clean batch, and at the vertex of the threat that finite differences point to.

    With a linear network and one label per example, the loss is monotonic in each input, so that vertex is the maximum.
    """

    def compute_loss(candidate):
        set_random_states(random_states)
        return module.compute_loss(batches.map_tensors(candidate, torch.clone), batch_index).item()

    clean_loss = compute_loss(batch)
    worst_batch = batch
    eps = module.threat.eps
    low, high = module.threat.bounds
    for path in module.input_paths:
        x = batches.get_entry(batch, path)
        values = x.flatten().float()
        signs = torch.zeros_like(values)
        for index, step in enumerate(eps * torch.eye(len(values))):
            moved = batches.replace_entry(batch, path, (values + step).view(x.shape).to(x.dtype))
            signs[index] = np.sign(compute_loss(moved) - clean_loss)
        vertex = (values + eps * signs).clamp(values.clamp_max(low), values.clamp_min(high))
        worst_batch = batches.replace_entry(worst_batch, path, vertex.view(x.shape).to(x.dtype))
    return clean_loss, compute_loss(worst_batch)


@pytest.mark.parametrize("name", [name for name in PATTERNS if name not in UNSUPPORTED])
def test_step_receives_worst_case(name):
    module, clean_batches = build_problem(name)
    loader = module.build_loader([batches.map_tensors(batch, torch.clone) for batch in clean_batches])
    build_trainer(AdversarialTraining(module.threat)).fit(module, loader)
    assert len(module.records) == BATCH_COUNT
    for batch_index, (random_states, received, loss) in enumerate(module.records):
        clean_batch = clean_batches[batch_index]
        for path in module.input_paths:
            delta = batches.get_entry(received, path).float() - batches.get_entry(clean_batch, path)
            assert delta.abs().max() <= module.threat.eps * 1.001
        clean_loss, worst_loss = compute_loss_range(module, clean_batch, batch_index, random_states)
        assert worst_loss > clean_loss
        assert loss - clean_loss >= 0.99 * (worst_loss - clean_loss)


@pytest.mark.parametrize(("name", "message"), UNSUPPORTED.items())
def test_unsupported_step_raises_before_first_update(name, message):
    module, clean_batches = build_problem(name)
    trainer = build_trainer(AdversarialTraining(module.threat))
    with pytest.raises(ValueError, match=message):
        trainer.fit(module, module.build_loader(clean_batches))
    assert all(parameter.grad is None for parameter in module.parameters())
