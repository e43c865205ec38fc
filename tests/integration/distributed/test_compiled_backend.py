from functools import partial
from unittest import mock

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from lightning_adv import methods
from tests.helpers import assert_same_weights
from tests.integration.distributed.helpers import (
    Module,
    build_distributed_trainer,
    build_labeled_loader,
    build_network,
    get_full_state_dict,
)
from tests.methods.cases import build_training_callback


def fit_with_backend(backend):
    counter = CompileCounterWithBackend("aot_eager")
    trainer = build_distributed_trainer("ddp", build_training_callback(methods.Madry(), backend=backend), max_epochs=2)
    with mock.patch("torch.compile", partial(torch.compile, backend=counter)):
        trainer.fit(Module(build_network()), build_labeled_loader())
    return get_full_state_dict(trainer), counter.frame_count


def test_compiled_backend_under_ddp_matches_eager(two_ranks):
    expected, _ = two_ranks(fit_with_backend, "eager")[0]
    for weights, graph_count in two_ranks(fit_with_backend, "compile"):
        # After its first step, Lightning leaves `forward` as an instance attribute, which fails a guard once.
        assert graph_count == 2
        assert_same_weights(weights, expected, 1e-9)
