"""The 19 common corruptions, at the ImageNet-C and the CIFAR-C constants.

Reference: Hendrycks and Dietterich, "Benchmarking Neural Network Robustness to Common
Corruptions and Perturbations", ICLR 2019.
"""

from tecajax.data.corruptions.corruptor import Corruptor
from tecajax.data.corruptions.table import CORRUPTIONS, STANDARD, check_severity, parse_corruptions

__all__ = ["CORRUPTIONS", "STANDARD", "Corruptor", "check_severity", "parse_corruptions"]
