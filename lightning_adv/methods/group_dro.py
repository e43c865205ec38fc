"""Group distributionally robust optimization (Sagawa et al., 2020)."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from lightning_adv.methods.base import Method, MethodWrapper
from lightning_adv.methods.madry import Madry
from lightning_adv.methods.step import Step
from lightning_adv.stats.groups import validate_groups
from lightning_adv.stats.multiplicative_weights import MultiplicativeWeights
from lightning_adv.utils import batches
from lightning_adv.utils.validation import validate_int, validate_non_negative

_GROUP_NAMES = ("g", "group", "groups", "group_id", "domain")


@dataclass(frozen=True)
class GroupDRO(MethodWrapper):
    """Minimizes a weighted average of the groups' mean losses, with weights that shift toward the worst group.

    The added term is that average minus the batch's mean loss, so `training_step` should return the mean loss plus any
    regularizers.

    Args:
        num_groups: The number of groups. Group indices start at 0.
        step_size: Each step multiplies a group's weight by `exp(step_size * group_loss)`.
        method: Generates the inputs. `Madry(clean_fraction=1)` leaves them clean, which gives standard group DRO.
        group_key: The position or name of the group index in a batch, unless it is third or has a common name. The
            label's key makes each class a group.
    """

    num_groups: int
    step_size: float = 0.01
    method: Method | dict[str, Any] = field(default_factory=Madry)
    group_key: int | str | None = None

    adds_loss: ClassVar[bool] = True

    def __post_init__(self) -> None:
        validate_int(self.num_groups, "num_groups", 1)
        super().__post_init__()
        self._require_input_only()
        self._validate_fields(validate_non_negative, "step_size")

    def perturb(self, step: Step) -> Tensor:
        if step.batch.head.name == "step":
            raise ValueError(
                "GroupDRO needs a loss per example, but training_step computes a custom loss, mixes labels or has "
                "several heads. Return the mean cross-entropy or mean squared error of one output."
            )
        # L-BFGS evaluates the loss several times per batch, but the weights must be updated only once.
        step.state["group_weights_due"] = True
        return self.inner.perturb(step)

    def extra_loss(self, step: Step, point: Tensor, logits: Tensor) -> Tensor:
        batch = step.batch
        losses = batch.head.loss(logits, batch.y)
        path = batches.find_entry(batch.batch, self.group_key, _GROUP_NAMES, 2, "group")
        groups = validate_groups(batches.get_entry(batch.batch, path), self.num_groups, len(losses)).to(losses.device)
        label_counts = batch.head.count_labels(batch.y).to(losses)
        losses = losses * label_counts
        rows = torch.stack([losses.detach(), label_counts], 1)
        sums, counts = step.sum_over_ranks(rows.new_zeros(self.num_groups, 2).index_add(0, groups, rows)).T
        weights = self._update_weights(step.state, sums.cpu(), counts.cpu()).to(losses)
        weighted_loss = ((weights / counts.clamp_min(1))[groups] * losses).sum()
        # DDP divides the gradients by the world size.
        return step.ranks * weighted_loss - losses.sum() / label_counts.sum().clamp_min(1)

    def _update_weights(self, state: dict[str, Any], sums: Tensor, counts: Tensor) -> Tensor:
        learner = MultiplicativeWeights(self.num_groups, self.step_size)
        if "group_learner" in state:
            learner.load_state_dict(state["group_learner"])
        if state.pop("group_weights_due", False) and sums.isfinite().all():
            # A group that is absent from the batch keeps its last loss. A loss of 0 would penalize rare groups.
            last_losses = torch.tensor(state.get("group_losses", [0.0] * self.num_groups))
            group_losses = torch.where(counts > 0, sums / counts, last_losses)
            learner.update(-group_losses)
            state.update(group_learner=learner.state_dict(), group_losses=group_losses.tolist())
            state["group_weights"] = learner.weights.tolist()
        return learner.weights
