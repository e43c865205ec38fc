"""LightningModules in the styles of public projects, each around a linear network with two classes."""

import random
from collections import namedtuple

import lightning as L
import numpy as np
import torch
import torchmetrics
from lightning.pytorch.utilities import CombinedLoader
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torchvision.transforms import v2

from lightning_adv import Linf
from lightning_adv.utils.batches import map_tensors
from tests.helpers import build_batch_loader

EPS = 0.02
IMAGE_SHAPE = (1, 3, 3)
PATTERNS = {}


def build_linear(output_count=2):
    return nn.Sequential(nn.Flatten(), nn.Linear(9, output_count))


def get_random_states():
    return torch.get_rng_state(), np.random.get_state(), random.getstate()


def set_random_states(states):
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])


class Pattern(L.LightningModule):
    """Records each step's random state, batch and loss. The learning rate is 0, so the weights stay fixed."""

    threat = Linf(EPS)
    input_paths = ((0,),)

    def __init_subclass__(cls):
        PATTERNS[cls.__name__] = cls

    def __init__(self):
        super().__init__()
        self.net = build_linear()
        self.records = []
        self.build_layers()

    def build_layers(self):
        pass

    def pack_batch(self, x, y):
        return x, y

    def build_loader(self, batches):
        return build_batch_loader(*batches)

    def forward(self, x):
        return self.net(x)

    def compute_loss(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(self.preprocess(x, batch_idx)), y)

    def preprocess(self, x, batch_idx):
        return x

    def training_step(self, batch, batch_idx):
        states = get_random_states()
        copy = map_tensors(batch, torch.clone)
        loss = self.compute_loss(batch, batch_idx)
        self.records.append((states, copy, loss.detach()))
        return self.finish_step(loss)

    def finish_step(self, loss):
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


# Steps that only apply a standard loss to forward.


class Plain(Pattern):
    pass


class CallsNetworkDirectly(Pattern):
    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self.net(batch[0]), batch[1])


class WeightedCriterion(Pattern):
    def build_layers(self):
        self.criterion = nn.CrossEntropyLoss(torch.tensor([0.3, 1.7]), label_smoothing=0.05)

    def compute_loss(self, batch, batch_idx):
        return self.criterion(self.forward(batch[0]), batch[1])


class LogSoftmaxOutput(Pattern):
    def forward(self, x):
        return F.log_softmax(self.net(x.view(x.size(0), -1)), dim=1)

    def compute_loss(self, batch, batch_idx):
        return F.nll_loss(self(batch[0]), batch[1])


class SigmoidOutput(Pattern):
    def build_layers(self):
        self.net = build_linear(1).append(nn.Sigmoid())

    def compute_loss(self, batch, batch_idx):
        return F.binary_cross_entropy(self(batch[0]).squeeze(1), batch[1].float())


class BinaryLogit(Pattern):
    def build_layers(self):
        self.net = build_linear(1)

    def compute_loss(self, batch, batch_idx):
        logits = self(batch[0])
        return F.binary_cross_entropy_with_logits(logits, batch[1].unsqueeze(1).type_as(logits))


class FocalLoss(Pattern):
    def compute_loss(self, batch, batch_idx):
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        return ((1 - torch.exp(-losses)) ** 2 * losses).mean()


class HandWrittenCrossEntropy(Pattern):
    def compute_loss(self, batch, batch_idx):
        return -(self(batch[0]).softmax(1) + 1e-8).log().gather(1, batch[1][:, None]).mean()


class WeightPenalty(Pattern):
    def compute_loss(self, batch, batch_idx):
        penalty = sum(parameter.square().sum() for parameter in self.parameters())
        return super().compute_loss(batch, batch_idx) + (1e-2 * penalty if batch_idx else 0)


class MetricsAndDictOutput(Pattern):
    def build_layers(self):
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=2)

    def compute_loss(self, batch, batch_idx):
        logits = self(batch[0])
        self.accuracy(logits, batch[1])
        return F.cross_entropy(logits, batch[1])

    def finish_step(self, loss):
        self.log_dict({"loss": loss, "accuracy": self.accuracy}, on_epoch=True, batch_size=1)
        return {"loss": loss, "step": self.global_step}


class IgnoredRows(Pattern):
    def pack_batch(self, x, y):
        return x, y.index_fill(0, torch.tensor([1, 4]), 255)

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=255)


class SampleWeights(Pattern):
    def pack_batch(self, x, y):
        return x, y, torch.rand(len(x))

    def compute_loss(self, batch, batch_idx):
        return (F.cross_entropy(self(batch[0]), batch[1], reduction="none") * batch[2]).mean()


class Regression(Pattern):
    def build_layers(self):
        self.net = build_linear(1)

    def pack_batch(self, x, y):
        return x, 0.6 + 0.4 * torch.rand(len(x))

    def compute_loss(self, batch, batch_idx):
        return F.mse_loss(self(batch[0])[:, 0], batch[1])


class HandWrittenRegression(Regression):
    def compute_loss(self, batch, batch_idx):
        return (self(batch[0]).flatten() - batch[1]).abs().mean()


class Segmentation(Pattern):
    def build_layers(self):
        self.net = nn.Conv2d(1, 2, 1)

    def pack_batch(self, x, y):
        return x, torch.tensor([0, 1, 255])[torch.randint(3, (len(x), 3, 3))]

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=255)


class InputsOutOfBounds(Pattern):
    def pack_batch(self, x, y):
        x[0, 0, 0] = torch.tensor([-1.5, 2.0, 1.05])
        return x, y


class FeaturesAndLogits(Pattern):
    def forward(self, x):
        features = x.flatten(1) * 2
        return features, self.net(features)

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0])[1], batch[1])


class ForwardTakesBatch(Pattern):
    input_paths = (("image",),)

    def pack_batch(self, x, y):
        return {"image": x, "label": y, "name": ["file"] * len(x)}

    def forward(self, batch):
        return self.net(batch["image"])

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch), batch["label"])


class LossInsideModel(Pattern):
    input_paths = (("pixel_values",),)

    class Model(nn.Module):
        Output = namedtuple("Output", "loss logits")

        def __init__(self):
            super().__init__()
            self.classifier = build_linear()

        def forward(self, pixel_values, labels):
            logits = self.classifier(pixel_values)
            return self.Output(nn.CrossEntropyLoss()(logits.view(-1, 2), labels.view(-1)), logits)

    def build_layers(self):
        self.net = self.Model()

    def pack_batch(self, x, y):
        return {"pixel_values": x, "labels": y}

    def forward(self, **inputs):
        return self.net(**inputs)

    def compute_loss(self, batch, batch_idx):
        return self(**batch).loss


class ProbeBehindNoGrad(Pattern):
    def build_layers(self):
        self.backbone = build_linear(9)

    def forward(self, x):
        with torch.no_grad():
            features = self.backbone(x)
        return self.net(features)


class ManualOptimization(Pattern):
    def build_layers(self):
        self.automatic_optimization = False

    def finish_step(self, loss):
        optimizer = self.optimizers()
        optimizer.zero_grad()
        self.manual_backward(loss)
        optimizer.step()


# Preprocessing and augmentation.


class NormalizeInStep(Pattern):
    def preprocess(self, x, batch_idx):
        return (0.5 - x) / 0.25


class NormalizeInPlace(Pattern):
    def preprocess(self, x, batch_idx):
        return x.sub_(0.5).div_(-0.25)


class ReshapeInStep(Pattern):
    def build_layers(self):
        self.net = nn.Linear(9, 2)

    def preprocess(self, x, batch_idx):
        return x.permute(0, 3, 2, 1).reshape(x.size(0), -1)


class ResizeInStep(Pattern):
    def pack_batch(self, x, y):
        return x[..., :2, :2].clone(), y

    def preprocess(self, x, batch_idx):
        return F.interpolate(x, size=3, mode="bilinear")


class Uint8Input(Pattern):
    threat = Linf(5, bounds=(0, 255))

    def pack_batch(self, x, y):
        return (255 * x).byte(), y

    def preprocess(self, x, batch_idx):
        return x.float() / 255


class Uint8WithTorchvision(Uint8Input):
    def preprocess(self, x, batch_idx):
        return v2.functional.to_dtype(x, torch.float32, scale=True).flip(-1)


class RoundTripThroughUint8(Pattern):
    threat = Linf(5 / 255)

    def pack_batch(self, x, y):
        return (255 * x).round() / 255, y

    def preprocess(self, x, batch_idx):
        return (x * 255).round().to(torch.uint8).flip(-1).float() / 255


class FlipWithPythonRandom(Pattern):
    def preprocess(self, x, batch_idx):
        return x.flip(-1) if random.random() < 0.5 else x


class FlipEachExample(Pattern):
    def preprocess(self, x, batch_idx):
        x = x.clone()
        is_flipped = torch.rand(len(x)) < 0.5
        x[is_flipped] = x[is_flipped].flip(-1)
        return x


class FlipFromSecondBatch(Pattern):
    def preprocess(self, x, batch_idx):
        return x.flip(-1) if batch_idx else x


class CropInForward(Pattern):
    def forward(self, x):
        if self.training:
            top, left = torch.randint(3, (2,)).tolist()
            x = F.pad(x, (1, 1, 1, 1))[..., top : top + 3, left : left + 3].flip(-1)
        return self.net(x)


class FlipInsideNetwork(Pattern):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(2, 9) / 3)

        def forward(self, x):
            return (x.flip(-2) if self.training else x).flatten(1) @ self.weight.T

    def build_layers(self):
        self.net = self.Network()


class TorchvisionTransforms(Pattern):
    def build_layers(self):
        self.transform = v2.Compose([v2.RandomCrop(3, padding=1), v2.RandomVerticalFlip(), v2.Normalize([0.5], [0.5])])

    @torch.no_grad()
    def preprocess(self, x, batch_idx):
        return self.transform(x)


class TransformsInSequential(Pattern):
    def build_layers(self):
        self.net = nn.Sequential(v2.RandomHorizontalFlip(0.9), v2.RandomErasing(1.0, (0.1, 0.3)), self.net)


class RandomRotation(Pattern):
    def preprocess(self, x, batch_idx):
        return v2.RandomRotation((60, 120), v2.InterpolationMode.BILINEAR)(x)


class GaussianNoise(Pattern):
    def preprocess(self, x, batch_idx):
        return x + 0.3 * torch.randn_like(x)


class AugmentOntoCanvas(Pattern):
    def preprocess(self, x, batch_idx):
        canvas = torch.zeros(x.shape)
        for index, image in enumerate(x):
            canvas[index] = image.roll(random.randrange(3), -1)
        return canvas


class MaskInBatch(Pattern):
    def pack_batch(self, x, y):
        return x, y, torch.randn_like(x).sign()

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] * batch[2]), batch[1])


class ManualOptimizationWithFlip(ManualOptimization):
    preprocess = FlipEachExample.preprocess


# Mixed labels.


class MixUp(Pattern):
    def compute_loss(self, batch, batch_idx):
        x, y = batch
        weight = np.random.beta(1, 1)
        order = torch.randperm(len(x))
        logits = self(weight * x + (1 - weight) * x[order])
        return weight * F.cross_entropy(logits, y) + (1 - weight) * F.cross_entropy(logits, y[order])


class MixUpOnSomeBatches(Pattern):
    def compute_loss(self, batch, batch_idx):
        x, y = batch
        weight = np.random.uniform(0.2, 0.8) if np.random.rand() < 0.5 else 1.0
        if weight < 1:
            x.mul_(weight).add_(x.flip(0).mul_(1 - weight))
        targets = torch.zeros(len(y), 2).scatter_(1, y[:, None], 1.0)
        targets = weight * targets + (1 - weight) * targets.flip(0)
        return torch.sum(-targets * F.log_softmax(self(x), dim=-1), dim=-1).mean()


class CutMix(Pattern):
    def compute_loss(self, batch, batch_idx):
        x, y = batch
        order = torch.randperm(len(x))
        x[..., :2] = x[order][..., :2]
        logits = self(x)
        return F.cross_entropy(logits, y) / 3 + 2 * F.cross_entropy(logits, y[order]) / 3


class TorchvisionMixUp(Pattern):
    def compute_loss(self, batch, batch_idx):
        x, y = v2.RandomChoice([v2.MixUp(num_classes=2), v2.CutMix(num_classes=2)])(*batch)
        return F.cross_entropy(self(x), y)


class ShuffledBatch(Pattern):
    def compute_loss(self, batch, batch_idx):
        order = torch.randperm(len(batch[0]))
        return F.cross_entropy(self(batch[0][order]), batch[1][order])


# A forward that is not the classifier.


class NoForward(CallsNetworkDirectly):
    forward = L.LightningModule.forward


class ForwardReturnsEmbeddings(Pattern):
    def build_layers(self):
        self.encoder = build_linear(9)

    def forward(self, x):
        return self.encoder(x)

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self.net(self(batch[0])), batch[1])


class ForwardReturnsArgmax(CallsNetworkDirectly):
    def forward(self, x):
        return self.net(x).argmax(1)


class ForwardUsesAveragedNetwork(CallsNetworkDirectly):
    def build_layers(self):
        self.averaged = build_linear()

    def forward(self, x):
        return self.averaged(x)


class ProbeBehindDetach(ForwardReturnsEmbeddings):
    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self.net(self(batch[0]).detach()), batch[1])


class ActivationCheckpointing(Pattern):
    def build_layers(self):
        self.scale = nn.Parameter(torch.tensor(-1.0))

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(checkpoint(self.net, self.scale * batch[0], use_reentrant=False), batch[1])


# Labels and batches that need decoding.


class LabelsFromOne(Pattern):
    def pack_batch(self, x, y):
        return x, y + 1

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1] - 1)


class InvertedLabels(Pattern):
    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), 1 - batch[1])


class UnlabeledRowsMasked(Pattern):
    def pack_batch(self, x, y):
        return x, y.index_fill(0, torch.tensor([0, 3]), -1)

    def compute_loss(self, batch, batch_idx):
        x, y = batch
        return F.cross_entropy(self(x[y >= 0]), y[y >= 0])


class UnconventionalKeys(Pattern):
    input_paths = (("scan",),)

    def pack_batch(self, x, y):
        return {"patient": torch.arange(len(x)), "diagnosis": y, "scan": x}

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch["scan"]), batch["diagnosis"])


class LabelFirst(Pattern):
    input_paths = ((1,),)

    def pack_batch(self, x, y):
        return y, x

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(batch[1]), batch[0])


class ImageWithMetadata(Pattern):
    def build_layers(self):
        self.metadata_head = nn.Linear(4, 2)

    def pack_batch(self, x, y):
        return x, torch.randn(len(x), 4), y

    def forward(self, x, metadata):
        return self.net(x) + self.metadata_head(metadata)

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(*batch[:2]), batch[2])


class OneVersusRest(Pattern):
    def compute_loss(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch[0]), F.one_hot(batch[1], 2).float())


# Several losses or inputs.


class TwoHeads(Pattern):
    def build_layers(self):
        self.regressor = build_linear(1)

    def pack_batch(self, x, y):
        return x, y, 1 + torch.rand(len(x), 1)

    def forward(self, x):
        return {"class": self.net(x), "age": self.regressor(x)}

    def compute_loss(self, batch, batch_idx):
        outputs = self(batch[0])
        return F.cross_entropy(outputs["class"], batch[1]) + 0.4 * F.mse_loss(outputs["age"], batch[2])


class Distillation(Pattern):
    def build_layers(self):
        self.teacher = build_linear().requires_grad_(False)

    def compute_loss(self, batch, batch_idx):
        logits = self(batch[0])
        with torch.no_grad():
            targets = F.softmax(self.teacher(batch[0]) / 2, 1)
        divergence = F.kl_div(F.log_softmax(logits / 2, 1), targets, reduction="batchmean")
        return F.cross_entropy(logits, batch[1]) + 4 * divergence


class DiceLoss(Pattern):
    def build_layers(self):
        self.net = nn.Conv2d(1, 1, 1)

    def pack_batch(self, x, y):
        return x, (torch.rand_like(x) > 0.5).float()

    def compute_loss(self, batch, batch_idx):
        probabilities = self(batch[0]).sigmoid()
        return 1 - 2 * (probabilities * batch[1]).sum() / (probabilities.sum() + batch[1].sum())


class Autoencoder(Pattern):
    def build_layers(self):
        self.net = build_linear(9)

    def compute_loss(self, batch, batch_idx):
        return F.mse_loss(self(batch[0]), batch[0].flatten(1))


class TwoLoaders(Pattern):
    input_paths = (("real", 0), ("synthetic", 0))

    def pack_batch(self, x, y):
        return {"real": (x[:4], y[:4]), "synthetic": (x[4:], y[4:])}

    def build_loader(self, batches):
        return CombinedLoader({name: build_batch_loader(*(batch[name] for batch in batches)) for name in batches[0]})

    def compute_loss(self, batch, batch_idx):
        return sum(F.cross_entropy(self(x), y) for x, y in batch.values())


class TwoLoadersConcatenated(TwoLoaders):
    def compute_loss(self, batch, batch_idx):
        x, y = map(torch.cat, zip(batch["synthetic"], batch["real"], strict=True))
        return F.cross_entropy(self(x), y)


class TwoLoadersOfDifferentSize(TwoLoaders):
    def pack_batch(self, x, y):
        return {"real": (x[:4], y[:4]), "synthetic": (x[4:, :, :2, :2].clone(), y[4:])}

    def compute_loss(self, batch, batch_idx):
        return sum(F.cross_entropy(self(F.interpolate(x, size=3)), y) for x, y in batch.values())


class PseudoLabels(TwoLoaders):
    def compute_loss(self, batch, batch_idx):
        x, y = batch["real"]
        logits = self(batch["synthetic"][0]) + torch.tensor([1.0, -1.0])
        return F.cross_entropy(self(x), y) + 0.5 * F.cross_entropy(logits, logits.detach().argmax(1))


class TwoViews(Pattern):
    input_paths = ((0, 0), (0, 1))

    def pack_batch(self, x, y):
        return [x, x.flip(-1)], y

    def compute_loss(self, batch, batch_idx):
        return F.cross_entropy(self(torch.cat(batch[0])), batch[1].repeat(2))


# Steps that have to raise.


class AugmentInNumpy(Pattern):
    def preprocess(self, x, batch_idx):
        return torch.from_numpy(x.numpy()[..., ::-1].copy())


class UnseededGenerator(Pattern):
    def preprocess(self, x, batch_idx):
        return x + torch.tensor(np.random.default_rng().normal(size=x.shape), dtype=x.dtype)


UNSUPPORTED = {"AugmentInNumpy": "NumPy", "UnseededGenerator": "different input"}
