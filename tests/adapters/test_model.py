import copy
import inspect
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from lightning_adv import L2, PGD, Linf
from lightning_adv.adapters.bound_batch import concatenate_bound_batches
from lightning_adv.adapters.model import ModelAdapter
from lightning_adv.runner.attack_runner import AttackRunner
from lightning_adv.tasks import Dense, Multilabel
from tests.adapters.linear_problem import build_problem
from tests.helpers import build_conv_net, generate_images

Output = namedtuple("Output", ["embedding", "prediction"])


class TwoLayers(nn.Module):
    def __init__(self, pack=None):
        super().__init__()
        self.backbone = nn.Linear(20, 8)
        self.head = nn.Linear(8, 3)
        self.auxiliary_head = nn.Linear(8, 3)
        self.pack = pack

    def compute_logits(self, x):
        return self.head(self.backbone(x))

    def forward(self, x):
        features = self.backbone(x)
        return self.pack(features, self.head(features), self.auxiliary_head(features))


@pytest.mark.parametrize(
    "pack",
    [
        lambda features, logits, auxiliary: (features, logits),
        lambda features, logits, auxiliary: (logits, features),
        lambda features, logits, auxiliary: (F.normalize(features.relu()), logits),
        lambda features, logits, auxiliary: (features, logits.softmax(1)),
        lambda features, logits, auxiliary: (logits, logits.softmax(1)),
        lambda features, logits, auxiliary: (logits, auxiliary),
        lambda features, logits, auxiliary: (F.linear(features, torch.ones(16, 8)), logits),
        lambda features, logits, auxiliary: (logits.sum(), logits.argmax(1), logits),
        lambda features, logits, auxiliary: Output(features, logits),
        lambda features, logits, auxiliary: {"aux": auxiliary, "out": logits},
        lambda features, logits, auxiliary: {"hidden": features, "digit": logits},
    ],
)
def test_logits_are_found_in_structured_output(pack):
    model = TwoLayers(pack)
    _, x, y = build_problem(3)
    assert torch.equal(ModelAdapter(model).bind((x, y)).eval_logits(), model.compute_logits(x))


def test_invalid_label_does_not_select_wider_features():
    _, x, y = build_problem(3)
    with pytest.raises(ValueError, match="3 is no class"):
        ModelAdapter(TwoLayers(lambda features, logits, auxiliary: (logits, features))).bind((x, y + 1))


def test_ambiguous_output_entries_require_a_key():
    model = TwoLayers(lambda features, logits, auxiliary: {"color": auxiliary, "digit": logits})
    _, x, y = build_problem(3)
    with pytest.raises(ValueError, match=r"\['color', 'digit'\] all fit"):
        ModelAdapter(model).bind((x, y))
    assert torch.equal(ModelAdapter(model, output_key="digit").bind((x, y)).eval_logits(), model.compute_logits(x))


class TakesTuple(TwoLayers):
    def forward(self, batch):
        return self.compute_logits(batch[0])


class TakesTensorNamedBatch(TwoLayers):
    def forward(self, batch):
        return self.compute_logits(batch)


class TakesDict(TwoLayers):
    def forward(self, sample):
        return self.compute_logits(sample["x"])


class RequiresLabels(TwoLayers):
    def forward(self, x, target):
        return F.cross_entropy(self.compute_logits(x), target), self.compute_logits(x)


class FailsWithoutLabels(TwoLayers):
    def forward(self, **inputs):
        logits = self.compute_logits(inputs["x"])
        return {"loss": F.cross_entropy(logits, inputs["labels"]), "logits": logits}


class HasUnresolvedAnnotations(TwoLayers):
    def forward(self, x: Images) -> Logits:  # noqa: F821
        return self.compute_logits(x)


@pytest.mark.parametrize(
    ("model_class", "is_dict"),
    [
        (TakesTuple, False),
        (TakesTensorNamedBatch, False),
        (TakesDict, True),
        (RequiresLabels, False),
        (FailsWithoutLabels, True),
        (HasUnresolvedAnnotations, False),
    ],
)
def test_call_style_is_inferred(model_class, is_dict):
    model = model_class()
    _, x, y = build_problem(3)
    bound = ModelAdapter(model).bind({"x": x, "labels": y} if is_dict else (x, y))
    assert torch.equal(bound.eval_logits(x / 2), model.compute_logits(x / 2))


def test_failing_model_reports_its_own_error():
    _, x, y = build_problem()
    with pytest.raises(RuntimeError, match=r"shape \(48, 20\) failed with RuntimeError: .*mat1 and mat2"):
        ModelAdapter(nn.Linear(7, 2)).bind((x, y))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_data_half", [False, True])
def test_half_precision_model_is_attacked_with_full_radius(dtype, is_data_half):
    layer = nn.Linear(3072, 2, bias=False)
    layer.weight.data = torch.randn(2, 3072).sign() / 8
    x = (0.2 + 0.7 * torch.rand(8, 3072)).to(dtype if is_data_half else torch.float32)
    y = torch.zeros(8, dtype=torch.long)
    bound = ModelAdapter(copy.deepcopy(layer).to(dtype)).bind((x, y), L2(0.5))
    x_adv = AttackRunner(label=None).maximize(bound, PGD(steps=5), bound.head.margin, bound.y, torch.Generator())
    assert (x_adv.dtype, bound.input_dtype) == (torch.float32, dtype)
    gain = layer(x_adv - x).diff()
    torch.testing.assert_close(gain, 0.5 * layer.weight.diff(dim=0).norm().expand_as(gain), rtol=0.02, atol=0)


def test_half_precision_model_behind_function_accepts_float32_input():
    layer, x, y = build_problem()
    half_layer = copy.deepcopy(layer).bfloat16()
    x_adv = PGD(stop_at_win=False).perturb(lambda x: half_layer(x), x, y, Linf(0.5 / 255, None))
    assert x_adv.dtype == torch.float32
    assert (x_adv - x).abs().max() <= 0.5 / 255
    assert (F.cross_entropy(layer(x_adv), y, reduction="none") > F.cross_entropy(layer(x), y, reduction="none")).all()


def test_normalized_half_precision_batch_passes_bounds_check():
    x = ((torch.tensor([[0.0, 1.0]]) - 0.4914) / 0.247).bfloat16()
    adapter = ModelAdapter(nn.Linear(2, 2).bfloat16())
    threat = Linf(0.1, mean=0.4914, std=0.247)
    assert adapter.bind((x, torch.tensor([0])), threat).region.dtype == torch.float32
    with pytest.raises(ValueError, match="bounds"):
        adapter.bind((2 * x, torch.tensor([0])), threat)


def test_shared_info_fixes_task_without_a_pass():
    layer, x, _ = build_problem(3)
    training_adapter = ModelAdapter(layer)
    training_adapter.bind((x, torch.tensor([[1.0, 1.0, 0.0]] * len(x))))
    layer.register_forward_hook(lambda *_: pytest.fail("The model was called."))
    bound = ModelAdapter(layer, info=training_adapter.info).bind((x, torch.tensor([[1.0, 0.0, 0.0]] * len(x))))
    assert bound.head == Multilabel()


def test_subsets_concatenate_to_original_batch():
    layer, x, y = build_problem()
    bound = ModelAdapter(layer).bind({"x": x.bfloat16(), "y": y, "path": [f"{row}.png" for row in range(len(x))]})
    joined = concatenate_bound_batches([bound[:10], bound[10:]])
    torch.testing.assert_close((joined.x, joined.y), (bound.x, bound.y), rtol=0, atol=0)
    assert joined.batch["path"] == bound.batch["path"]


def test_logits_compile_to_one_graph():
    model = build_conv_net().eval()
    bound = ModelAdapter(model).bind(generate_images())
    compiled = torch.compile(bound.logits, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(bound.x), model(bound.x))


def test_adapter_adds_two_frames():
    layer, x, y = build_problem()
    stacks = []
    bound = ModelAdapter(layer, lambda x: stacks.append(inspect.stack(0)) or layer(x)).bind((x, y))
    bound.logits(x)
    assert sum("lightning_adv" in frame.filename for frame in stacks[-1]) == 2


class Tagger(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.embedding = nn.Embedding(30, 6)
        self.head = nn.Linear(6, class_count)

    def forward(self, input_ids):
        return self.head(self.embedding(input_ids))


@pytest.mark.parametrize("length", [3, 7])
def test_token_logits_are_arranged_with_classes_first(length):
    model = Tagger(3)
    batch = {"input_ids": torch.randint(30, (5, length)), "labels": torch.randint(3, (5, length))}
    bound = ModelAdapter(model, embedding="embedding").bind(batch)
    assert bound.head == Dense(1)
    assert torch.equal(bound.eval_logits(), model(batch["input_ids"]).transpose(1, 2))


def test_unshifted_language_model_labels_are_rejected():
    input_ids = torch.randint(30, (5, 7))
    labels = input_ids.masked_fill(input_ids < 5, -100)
    with pytest.raises(ValueError, match="labels equal the token ids"):
        ModelAdapter(Tagger(30), embedding="embedding").bind({"input_ids": input_ids, "labels": labels})


@pytest.mark.parametrize(
    "encode",
    [lambda y: y, lambda y: y[:, None], lambda y: y.byte(), lambda y: F.one_hot(y, 4).movedim(-1, 1).float()],
    ids=["indices", "channel", "uint8", "one_hot"],
)
def test_mask_encodings_are_equivalent(encode):
    convolution = nn.Conv2d(2, 4, 1)
    x = torch.rand(5, 2, 4, 4)
    masks = torch.randint(4, (5, 4, 4))
    bound = ModelAdapter(convolution).bind({"image": x, "mask": encode(masks)})
    assert torch.equal(bound.y, masks)
    assert torch.equal(bound.eval_logits(), convolution(x))


@pytest.mark.parametrize("output_shape", [(5, 1, 4, 6), (5, 4, 6)])
@pytest.mark.parametrize("mask_shape", [(5, 1, 4, 6), (5, 4, 6)])
def test_binary_mask_has_binary_cross_entropy(output_shape, mask_shape):
    x = torch.randn(5, 24)
    masks = torch.randint(2, mask_shape).float()
    bound = ModelAdapter(nn.Unflatten(1, output_shape[1:])).bind((x, masks))
    expected = F.binary_cross_entropy_with_logits(x, masks.flatten(1))
    torch.testing.assert_close(bound.head.mean_loss(bound.eval_logits(), bound.y), expected)


def test_low_resolution_logits_are_upsampled():
    convolution = nn.Conv2d(2, 3, 4, stride=4)
    x = torch.rand(5, 2, 8, 12)
    bound = ModelAdapter(convolution).bind((x, torch.randint(3, (5, 8, 12))))
    assert torch.equal(bound.eval_logits(), F.interpolate(convolution(x), (8, 12), mode="bilinear"))
    with pytest.raises(ValueError, match="do not fit"):
        ModelAdapter(convolution).bind((x, torch.randint(3, (5, 7, 5))))
