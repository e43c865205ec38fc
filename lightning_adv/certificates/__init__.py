"""Certified robustness: randomized smoothing for L2, and complete verification of small ReLU networks for L-inf."""

from lightning_adv.certificates.noise import GaussianNoise
from lightning_adv.certificates.smoothing import SmoothedClassifier, certify
from lightning_adv.certificates.smoothing_report import ABSTAIN, Certificate, SmoothingReport
from lightning_adv.certificates.tracing import UnsupportedModel
from lightning_adv.certificates.verification import verify
from lightning_adv.certificates.verification_report import Verdict, Verification

# torchmetrics imports matplotlib.
lazy from lightning_adv.certificates.metric import CertifiedAccuracy

__all__ = [
    "ABSTAIN",
    "Certificate",
    "CertifiedAccuracy",
    "GaussianNoise",
    "SmoothedClassifier",
    "SmoothingReport",
    "UnsupportedModel",
    "Verdict",
    "Verification",
    "certify",
    "verify",
]
