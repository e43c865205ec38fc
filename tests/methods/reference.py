"""Reference implementations of the methods' published formulas, in a plain PyTorch loop and float64."""

import copy
from functools import partial

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

from lightning_adv import Transformed
from lightning_adv.utils.rng import create_keyed_generator
from tests.helpers import PlainModule, build_conv_net, generate_images

EPS = 0.03
STEPS = 3
EPOCHS = 3
BATCH = 8
LR = 0.02
FLIP = Transformed({"name": "RandomHorizontalFlip", "p": 1.0})
SGD = partial(torch.optim.SGD, lr=LR, momentum=0.9)


def build_network(frozen=False):
    """With `frozen`, BatchNorm uses its running statistics, so that examples are independent of their batch."""
    net = build_conv_net().double()
    net[-1].weight.data *= 4
    net[1].train(not frozen)
    return net


def build_dataset(count=24):
    """Most labels are the untrained network's predictions, so examples are robust, non-robust or misclassified."""
    x, y = generate_images(count)
    predictions = build_network().eval()(x.double()).argmax(1)
    return TensorDataset(x.double(), torch.where(torch.arange(count) % 6 == 0, y, predictions))


class Module(PlainModule):
    """Shuffles reproducibly for any world size."""

    def __init__(self, frozen=False, count=24, **loader_options):
        super().__init__(build_network(frozen), LR)
        self.count = count
        self.loader_options = loader_options

    def train_dataloader(self):
        data = build_dataset(self.count)
        ranks = self.trainer.world_size
        sampler = DistributedSampler(data, ranks, self.global_rank)
        return DataLoader(data, BATCH // ranks, sampler=sampler, **self.loader_options)


def broadcast(values):
    return torch.as_tensor(values, dtype=torch.float64).view(-1, 1, 1, 1)


def project(point, x, eps):
    return torch.clamp(point, x - eps, x + eps).clamp(0, 1)


def compute_gradient(compute_loss, point):
    point = point.detach().requires_grad_()
    return torch.autograd.grad(compute_loss(point).sum(), point)[0]


def run_pgd(compute_loss, x, eps=EPS, start=None, steps=STEPS, size=2.5 / STEPS, stops=None):
    point = x if start is None else project(start, x, eps)
    is_active = torch.ones(len(x), dtype=torch.bool)
    for step in range(steps):
        gradient = compute_gradient(compute_loss, point)
        if stops is not None:
            is_active &= ~stops(step, point, gradient)
        point = project(point + broadcast(is_active) * size * eps * gradient.sign(), x, eps)
    return point


def compute_kl(clean, perturbed):
    return (clean.softmax(1) * (clean.log_softmax(1) - perturbed.log_softmax(1))).sum(1)


def compute_true_and_wrong_probabilities(logits, y):
    p = logits.softmax(1)
    return p[range(len(y)), y], p.masked_fill(F.one_hot(y, 3).bool(), 0).amax(1)


class Madry:
    """`run_attack` receives a copy of the network in eval mode, and `compute_loss` the network in training."""

    replays = 1

    def __init__(self, frozen=False, gamma=0.0):
        self.net = build_network(frozen)
        self.gamma = gamma
        self.radii = {}
        self.losses = []

    def run_attack(self, net, x, y, indices, progress, generator):
        return run_pgd(self.bind_cross_entropy(net, y), x)

    def compute_loss(self, net, x, y, point):
        return F.cross_entropy(net(point), y)

    def bind_cross_entropy(self, net, y):
        return lambda point: F.cross_entropy(net(point), y, reduction="none")

    def after_backward(self, rank, x, point):
        pass

    def fit(self, ranks=1, optimizer=SGD, clip=list):
        optimizer = optimizer(self.net.parameters())
        data = build_dataset()
        for epoch in range(EPOCHS):
            order = torch.randperm(len(data), generator=torch.Generator().manual_seed(epoch)).split(BATCH)
            for batch_index, indices in enumerate(order):
                for _ in range(self.replays):
                    eval_net = copy.deepcopy(self.net).eval()
                    shards = []
                    for rank in range(ranks):
                        self.position = rank, batch_index
                        shard_indices = indices[rank::ranks]
                        generator = create_keyed_generator("cpu", 0, rank, "train", epoch, batch_index)
                        progress = (epoch + batch_index / len(order)) / EPOCHS
                        shards.append(
                            (
                                *data[shard_indices],
                                self.run_attack(
                                    eval_net, *data[shard_indices], shard_indices.tolist(), progress, generator
                                ),
                            )
                        )
                    optimizer.zero_grad()
                    self.backward(shards)
                    clip(self.net.parameters())
                    optimizer.step()
                    for rank, (x, _, point) in enumerate(shards):
                        self.after_backward(rank, x, point)
        return self

    def backward(self, shards):
        deltas = {}
        if self.gamma:  # AWP, with a proxy network as in the original code.
            proxy = copy.deepcopy(self.net)
            sum(self.compute_loss(proxy, *shard) for shard in shards).backward()
            for weight, proxy_weight in zip(self.net.parameters(), proxy.parameters(), strict=True):
                if weight.ndim > 1:
                    deltas[weight] = self.gamma * weight.data.norm() * proxy_weight.grad / proxy_weight.grad.norm()
        for weight, delta in deltas.items():
            weight.data += delta
        loss = sum(self.compute_loss(self.net, *shard) for shard in shards) / len(shards)
        loss.backward()
        self.losses.append(loss.item())
        for weight, delta in deltas.items():
            weight.data -= delta


class TRADES(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        start = x + 0.001 * torch.randn(x.shape, generator=generator, dtype=x.dtype)
        return run_pgd(lambda point: compute_kl(net(x).detach(), net(point)), x, start=start)

    def compute_loss(self, net, x, y, point):
        clean = net(x)
        return F.cross_entropy(clean, y) + 6 * compute_kl(clean, net(point)).mean()


class MART(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        return run_pgd(
            self.bind_cross_entropy(net, y),
            x,
            start=x + 0.001 * torch.randn(x.shape, generator=generator, dtype=x.dtype),
        )

    def compute_loss(self, net, x, y, point):
        perturbed = net(point)
        clean = net(x)
        true_probability, wrong_probability = compute_true_and_wrong_probabilities(perturbed, y)
        boosted = -true_probability.log() - (1.0001 - wrong_probability).log()
        return (
            boosted + 5 * compute_kl(clean, perturbed) * (1 - compute_true_and_wrong_probabilities(clean, y)[0])
        ).mean()


class MMA(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        def compute_soft_margin(point, label):
            logits = net(point)[0]
            return logits[torch.arange(3) != label].logsumexp(0) - logits[label]

        points = x.clone()
        categories = []
        for row, (clean, label, index) in enumerate(zip(x[:, None], y, indices, strict=True)):
            if compute_soft_margin(clean, label) >= 0:
                self.radii[index] = 0.0
                categories.append("misclassified")
                continue
            radius = max(self.radii.get(index, 0), 0.25) * EPS
            delta = run_pgd(lambda point, label=label: compute_soft_margin(point, label), clean, radius) - clean
            direction = delta / delta.abs().max()
            low = 0
            high = 1.05 * 1.5 * EPS
            for _ in range(10):
                middle = (low + high) / 2
                crossed = compute_soft_margin((clean + middle * direction).clamp(0, 1), label) >= 0
                low, high = (low, middle) if crossed else (middle, high)
            margin = (low + high) / 2
            points[row] = (clean + margin * direction).clamp(0, 1)[0]
            self.radii[index] = margin / EPS
            categories.append("near" if margin < 1.5 * EPS else "far")
        self.categories = getattr(self, "kinds", set()) | set(categories)
        return points, *(
            torch.tensor([category == item for item in categories]) for category in ("misclassified", "near")
        )

    def compute_loss(self, net, x, y, attack_result):
        point, wrong, near = attack_result
        clean = self.bind_cross_entropy(net, y)(x)
        return clean.mean() / 3 + 2 / 3 * (
            self.bind_cross_entropy(net, y)(point)[near].sum() + clean[wrong].sum()
        ) / len(x)


class InstanceAdaptive(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        def is_robust(fractions):
            return net(run_pgd(self.bind_cross_entropy(net, y), x, EPS * broadcast(fractions))).argmax(1) == y

        is_correct = net(x).argmax(1) == y
        gamma = 1.9 / 8
        if progress < 1 / 11:
            self.radii.update(zip(indices, is_correct.double().tolist(), strict=True))
            return run_pgd(self.bind_cross_entropy(net, y), x, EPS * broadcast(is_correct))
        old = torch.tensor([self.radii.get(index, 1.0) for index in indices], dtype=torch.float64)
        for index, radius, *outcomes in zip(
            indices, old.tolist(), is_correct, is_robust(old + gamma), is_robust(old), strict=True
        ):
            correct, is_robust_at_larger, is_robust_at_current = outcomes
            choice = (
                0
                if not correct
                else radius + gamma
                if is_robust_at_larger
                else radius
                if is_robust_at_current
                else max(radius - gamma, 0)
            )
            self.radii[index] = 0.1 * choice + 0.9 * radius
        return run_pgd(self.bind_cross_entropy(net, y), x, EPS * broadcast([self.radii[index] for index in indices]))


class DynamicAT(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        def has_converged(step, point, gradient):
            fosc = EPS * gradient.abs().sum((1, 2, 3)) - ((point - x) * gradient).sum((1, 2, 3))
            return (fosc <= 0.5 * max(1 - progress * 6 / 5, 0)) & (step > 0)

        return run_pgd(self.bind_cross_entropy(net, y), x, stops=has_converged)


class ATES(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        def exceeds_gap(step, point, gradient):
            true_probability, wrong_probability = compute_true_and_wrong_probabilities(net(point), y)
            return wrong_probability - true_probability > min(max(progress - 0.3, 0), 0.4)

        return run_pgd(self.bind_cross_entropy(net, y), x, stops=exceeds_gap)


def sample_uniform(x, generator):
    return torch.rand(x.shape, generator=generator, dtype=x.dtype) * 2 - 1


class RandomFGSM(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        return run_pgd(
            self.bind_cross_entropy(net, y), x, start=x + EPS * sample_uniform(x, generator), steps=1, size=1.25
        )


class NFGSM(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        noisy = (x + 2 * EPS * sample_uniform(x, generator)).clamp(0, 1)
        return (noisy + EPS * compute_gradient(self.bind_cross_entropy(net, y), noisy).sign()).clamp(0, 1)


class Fast(RandomFGSM):
    def run_attack(self, net, x, y, indices, progress, generator):
        first = super().run_attack(net, x, y, indices, progress, generator)
        return run_pgd(self.bind_cross_entropy(net, y), x, start=first, steps=1, size=0.75)


class Free(Madry):
    replays = 3

    def run_attack(self, net, x, y, indices, progress, generator):
        rank, batch_index = self.position
        if batch_index == 0 and len(self.losses) % self.replays == 0:
            self.deltas = getattr(self, "moves", {}) | {rank: 0}
        return (x + self.deltas[rank]).clamp(0, 1).requires_grad_()

    def after_backward(self, rank, x, point):
        self.deltas[rank] = project(point.detach() + EPS * point.grad.sign(), x, EPS) - x


class DualBatchNorm(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.main = norm
        self.auxiliary = copy.deepcopy(norm)
        self.perturbed = False

    def forward(self, x):
        return self.auxiliary(x) if self.perturbed else self.main(x)


class AdvProp(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        net[1].perturbed = True
        return super().run_attack(net, x, y, indices, progress, generator)

    def compute_loss(self, net, x, y, point):
        net[1].perturbed = False
        clean = F.cross_entropy(net(x), y)
        net[1].perturbed = True
        return clean + F.cross_entropy(net(point), y)

    def backward(self, shards):
        """Each rank updates its own statistics. The main layer keeps rank 0's, and the auxiliary one the mean."""
        if len(shards) == 1:
            return super().backward(shards)
        ranks = [copy.deepcopy(self.net) for _ in shards]
        for net, shard in zip(ranks, shards, strict=True):
            self.compute_loss(net, *shard).backward()
        for name, weight in self.net.named_parameters():
            if weight.requires_grad:
                weight.grad = sum(net.get_parameter(name).grad for net in ranks) / len(ranks)
        for name, buffer in self.net.named_buffers():
            values = [net.get_buffer(name) for net in ranks]
            buffer.copy_(sum(values) / len(values) if ".auxiliary." in name else values[0])

    def fit(self, ranks=1, **options):
        self.net[1] = DualBatchNorm(self.net[1])
        super().fit(ranks, **options)
        self.auxiliary = self.net[1].auxiliary
        self.net[1] = self.net[1].main
        return self


class SMART(TRADES):
    def compute_loss(self, net, x, y, point):
        clean = net(x).log_softmax(1)
        adversarial = net(point).log_softmax(1)
        forward = F.kl_div(adversarial, clean.detach(), reduction="batchmean", log_target=True)
        reverse = F.kl_div(clean, adversarial.detach(), reduction="batchmean", log_target=True)
        return F.nll_loss(clean, y) + forward + reverse


class FreeLB(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        iterates = [project(x + EPS * sample_uniform(x, generator), x, EPS)]
        for _ in range(2):
            gradient = compute_gradient(self.bind_cross_entropy(net, y), iterates[-1])
            iterates.append(project(iterates[-1] + EPS / 2 * gradient.sign(), x, EPS))
        return iterates

    def compute_loss(self, net, x, y, iterates):
        # The order affects only BatchNorm's running statistics.
        return sum(F.cross_entropy(net(iterates[index]), y) for index in (2, 0, 1)) / 3


class NuAT(Madry):
    def run_attack(self, net, x, y, indices, progress, generator):
        self.weight = 4 * progress
        is_odd_batch = self.position[1] % 2
        start = (x + EPS / 2 * sample_uniform(x, generator).sign()).clamp(0, 1)

        def compute_objective(point):
            nuclear_norm = torch.linalg.svdvals(net(point) - net(x).detach()).sum()
            return F.cross_entropy(net(point), y) + is_odd_batch * self.weight * nuclear_norm / len(x)

        return project(start + EPS * compute_gradient(compute_objective, start).sign(), x, EPS)

    def compute_loss(self, net, x, y, point):
        clean = net(x)
        return F.cross_entropy(clean, y) + self.weight * torch.linalg.svdvals(net(point) - clean).sum() / len(x)


class DAJAT(AdvProp):
    """Both augmented views are horizontal flips."""

    def run_attack(self, net, x, y, indices, progress, generator):
        pairs = []
        for view_index, view in enumerate([x, x.flip(3), x.flip(3)]):
            net[1].perturbed = view_index > 0
            if view_index:
                FLIP.around(x).sample(generator)  # Advances the generator as sampling the view does.
            clean = net(view).detach()
            start = view + 0.001 * torch.randn(x.shape, generator=generator, dtype=x.dtype)
            point = run_pgd(lambda point, clean=clean: compute_kl(clean, net(point)), view, EPS * progress, start, 2, 1)
            pairs.append((view, point))
        return pairs

    def compute_loss(self, net, x, y, pairs):
        trades_losses = []
        probabilities = []
        for view_index, (view, point) in enumerate(pairs):
            net[1].perturbed = view_index > 0
            clean = net(view)
            trades_losses.append(F.cross_entropy(clean, y) + 11 * compute_kl(clean, net(point)).mean())
            probabilities.append(clean.softmax(1))
        probabilities = torch.stack(probabilities)
        mixture_entropy = torch.special.entr(probabilities.mean(0)).sum(1)
        jensen_shannon = mixture_entropy - torch.special.entr(probabilities).sum(2).mean(0)
        return sum(trades_losses) / 3 + 2 * jensen_shannon.mean()
