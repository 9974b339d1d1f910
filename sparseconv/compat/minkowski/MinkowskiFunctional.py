"""`torch.nn.functional` on the features of a tensor or field. A loss gives a plain tensor."""

from collections.abc import Callable
from typing import Any

import torch

from .rows import Rows, check_rows, with_features

__all__: list[str] = []


def _on_features(name: str, is_loss: bool = False) -> Callable[..., Any]:
    function = getattr(torch.nn.functional, name)

    def apply(input: Rows, *args: Any, **kwargs: Any) -> Any:
        check_rows(input)
        result = function(input.features, *args, **kwargs)
        return result if is_loss else with_features(input, result)

    apply.__name__ = apply.__qualname__ = name  # Which lets a model that holds it be pickled.
    __all__.append(name)
    return apply


alpha_dropout = _on_features("alpha_dropout")
batch_norm = _on_features("batch_norm")
celu = _on_features("celu")
dropout = _on_features("dropout")
elu = _on_features("elu")
gelu = _on_features("gelu")
glu = _on_features("glu")
gumbel_softmax = _on_features("gumbel_softmax")
hardshrink = _on_features("hardshrink")
hardsigmoid = _on_features("hardsigmoid")
hardswish = _on_features("hardswish")
hardtanh = _on_features("hardtanh")
leaky_relu = _on_features("leaky_relu")
linear = _on_features("linear")
log_softmax = _on_features("log_softmax")
logsigmoid = _on_features("logsigmoid")
normalize = _on_features("normalize")
prelu = _on_features("prelu")
relu = _on_features("relu")
relu6 = _on_features("relu6")
rrelu = _on_features("rrelu")
selu = _on_features("selu")
sigmoid = _on_features("sigmoid")
silu = _on_features("silu")
softmax = _on_features("softmax")
softmin = _on_features("softmin")
softplus = _on_features("softplus")
softshrink = _on_features("softshrink")
softsign = _on_features("softsign")
tanh = _on_features("tanh")
tanhshrink = _on_features("tanhshrink")
threshold = _on_features("threshold")

binary_cross_entropy = _on_features("binary_cross_entropy", is_loss=True)
binary_cross_entropy_with_logits = _on_features("binary_cross_entropy_with_logits", is_loss=True)
cross_entropy = _on_features("cross_entropy", is_loss=True)
hinge_embedding_loss = _on_features("hinge_embedding_loss", is_loss=True)
kl_div = _on_features("kl_div", is_loss=True)
l1_loss = _on_features("l1_loss", is_loss=True)
mse_loss = _on_features("mse_loss", is_loss=True)
multi_margin_loss = _on_features("multi_margin_loss", is_loss=True)
multilabel_margin_loss = _on_features("multilabel_margin_loss", is_loss=True)
multilabel_soft_margin_loss = _on_features("multilabel_soft_margin_loss", is_loss=True)
nll_loss = _on_features("nll_loss", is_loss=True)
poisson_nll_loss = _on_features("poisson_nll_loss", is_loss=True)
smooth_l1_loss = _on_features("smooth_l1_loss", is_loss=True)
soft_margin_loss = _on_features("soft_margin_loss", is_loss=True)
