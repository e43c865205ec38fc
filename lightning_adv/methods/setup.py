"""The configuration of a run, against which a method validates itself before training starts."""

from dataclasses import dataclass

from lightning_adv.attacks import PGD, Attack
from lightning_adv.threats import NormBall, Threat


@dataclass(frozen=True)
class Setup:
    """The argument of `Method.check`. Each `require_*` raises a `ValueError` that names `method` and a remedy.

    The argument `because` completes a sentence that starts with the method's name.
    """

    threat: Threat
    attack: Attack
    automatic_optimization: bool
    accumulates_gradients: bool
    shards_weights: bool
    has_end: bool
    """Whether `max_epochs` or `max_steps` is set."""
    gathers_weights: bool = False
    """Whether all weights of a sharded model are in memory during `perturb` and `before_step`."""

    def require_ball(self, method: object) -> None:
        """Require a norm ball, for a method that takes gradient steps or scales the radius."""
        for threat in self.threat.members:
            if not isinstance(threat, NormBall):
                raise ValueError(
                    f"{_get_name(method)} needs a norm ball (Linf, L2 or L1), got threat={_get_name(threat)}. "
                    "Madry(), TRADES(), MART() and SMART() support any threat model."
                )

    def require_pgd(self, method: object) -> None:
        """Require `PGD` in a norm ball, for a method that sets its stopping criteria."""
        self.require_ball(method)
        if not isinstance(self.attack, PGD):
            raise ValueError(f"{_get_name(method)} stops PGD early, but the attack is {_get_name(self.attack)}.")

    def require_no_attack(self, method: object) -> None:
        """Require a norm ball and the default `attack`, for a method that defines its own steps."""
        self.require_ball(method)
        if self.attack != PGD().for_training():
            raise ValueError(
                f"{_get_name(method)} defines its own steps and would ignore attack={_get_name(self.attack)}(...). "
                "Remove that argument."
            )

    def require_automatic_optimization(self, method: object, because: str) -> None:
        """Require automatic optimization, for a method that changes the backward pass or the optimizer step."""
        if not self.automatic_optimization:
            raise ValueError(
                f"{_get_name(method)} {because}, which is impossible under manual optimization. "
                "Use automatic optimization, or a method that only replaces the input, such as Madry()."
            )

    def require_whole_weights(self, method: object, because: str) -> None:
        """Require all weights in memory, for a method that reads them other than through `Step.displacement`."""
        if self.shards_weights and not self.gathers_weights:
            raise ValueError(
                f"{_get_name(method)} {because}. The strategy shards the weights, and their total size exceeds "
                "gathered_gib=. Increase that limit, or use another method."
            )

    def require_unsharded(self, method: object, because: str) -> None:
        """Require an unsharded model, for a method that adds optimizer parameters, which FSDP cannot clip or save."""
        if self.shards_weights:
            raise ValueError(f"{_get_name(method)} {because}, but the strategy shards the weights. Use strategy='ddp'.")

    def require_end(self, method: object) -> None:
        """Require a finite run, for a method with a schedule."""
        if not self.has_end:
            raise ValueError(
                f"{_get_name(method)}'s schedule spans the run, whose length is unlimited. Set max_epochs or max_steps."
            )


def _get_name(value: object) -> str:
    return type(value).__name__
