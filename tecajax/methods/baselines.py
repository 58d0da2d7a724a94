"""The methods that update no parameter."""

from tecajax.method import Method
from tecajax.methods.registry import register_method


def source() -> Method:
    """Predicts with the source model, without adaptation.

    With an enhancer and `logit_switching=False`, this is Input Adapt.

    Example:
      >>> method = source()
    """
    return Method(statistics="stored")


def bn_adapt() -> Method:
    """Normalises each batch with its own BatchNorm statistics. No batch affects a later one.

    Example:
      >>> method = bn_adapt()

    Reference:
      Schneider et al., "Improving robustness against common corruptions by covariate shift
      adaptation", NeurIPS 2020.
    """
    return Method(statistics="batch")


register_method("source", source, title="Source")
register_method("input_adapt", source, title="Input Adapt", is_enhancer_only=True)
register_method("bn_adapt", bn_adapt, title="BN Adapt")
