"""A convolution, a batch norm, a residual sum and a ReLU as one autograd node."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import reference
from ..backends.interface import Backend, Running
from ..functional.norm import Norm
from ..ops.convolution import multiply_gradients, weight_layout
from ..ops.norm import Recomputation, batch_norm_gradients
from ..rulebook import Rulebook
from ..torch_private import release_saved_tensors
from .graph import Convolution


class TrainingStep(NamedTuple):
    """All about such a node that is the same on each call. Without a norm it only convolves."""

    backend: Backend
    convolution: Convolution
    filters: Tensor  # This and the bias are views of the parameters that autograd does not follow.
    bias: Tensor | None
    layout: list[int] | None  # for the weight's gradient
    axes: list[int]  # of the filters, in the order in which the parameter has them
    norm: Norm | None
    running: Running | None
    relu: bool
    is_recomputed: bool  # whether the next step may recompute this one's output, and not keep it

    def __call__(
        self,
        features: Tensor,
        source: Recomputation | None,
        rulebook: Rulebook,
        residual: Tensor | None,
    ) -> tuple[Tensor, Recomputation | None]:
        """`source` tells how to recompute `features`."""
        norm, parameters = self.norm, self.convolution[:2]
        affine: Any = (None, None) if norm is None else (norm.weight, norm.bias)
        results = FusedStep.apply(features, *parameters, *affine, residual, self, rulebook, source)
        if norm is None or not self.is_recomputed:
            return results[0], None
        output, convolved, mean, variance = results
        return output, Recomputation(
            convolved, affine[0], affine[1], mean, variance, norm.eps, self.relu
        )


def training_step(
    backend: Backend, convolution: Convolution, norm: Norm | None, relu: bool, is_recomputed: bool
) -> TrainingStep:
    """For a contiguous weight, of which the filters are then a view."""
    weight, bias, as_operands = convolution[:3]
    filters, bias = as_operands(weight.detach(), None if bias is None else bias.detach())
    axes = sorted(range(4), key=filters.stride().__getitem__, reverse=True)
    views = filters, bias, weight_layout(filters), axes
    running = None if norm is None else norm.running()
    return TrainingStep(backend, convolution, *views, norm, running, relu, is_recomputed)


class FusedStep(torch.autograd.Function):
    """The convolution's result is a second output, so that a second derivative can follow it."""

    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        norm_weight: Tensor,
        norm_bias: Tensor,
        residual: Tensor | None,
        step: TrainingStep,
        rulebook: Rulebook,
        source: Recomputation | None,
    ) -> tuple[Tensor, ...]:
        backend, norm, needs = step.backend, step.norm, ctx.needs_input_grad
        table, reverse, mirrored = rulebook.tables()
        ready = backend.ready_weight(step.filters, features) if needs[0] else step.filters
        convolved = backend.gather_multiply(
            features, ready, step.bias, table, mirrored, rulebook.cache
        )
        # Only the weight's gradient needs the input.
        inputs = () if not needs[1] else (features,) if source is None else source[:5]
        ctx.step, ctx.ready, ctx.source = step, ready, source and source[5:]
        ctx.mirrored, ctx.caches = mirrored, (rulebook.cache, rulebook.reverse_cache)
        ctx.set_materialize_grads(False)
        if norm is None:
            ctx.save_for_backward(weight, table, reverse, *[None] * 6, *inputs)
            return (convolved,)

        normalizing = backend if convolved.shape[0] > 1 else reference  # Kernels need two rows.
        output, mean, variance = normalizing.batch_norm(
            convolved, norm_weight, norm_bias, norm.eps, residual, step.relu, step.running
        )
        ctx.adds = residual is not None
        kept = output if step.relu and ctx.adds else None
        of_norm = convolved, norm_weight, norm_bias, mean, variance, kept
        ctx.save_for_backward(weight, table, reverse, *of_norm, *inputs)
        if not step.is_recomputed:
            return output, convolved
        ctx.mark_non_differentiable(mean, variance)
        return output, convolved, mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Any, *others: Any) -> tuple[Tensor | None, ...]:
        step, needs, saved = ctx.step, ctx.needs_input_grad, ctx.saved_tensors
        (weight, table, reverse), of_norm, inputs = saved[:3], saved[3:9], saved[9:]
        rulebook, ready = Rulebook(table, reverse, ctx.mirrored, *ctx.caches), ctx.ready
        ctx.caches, ctx.ready = (), None  # A loss that the user keeps would else keep them.
        release_saved_tensors(ctx)

        norm_grads: tuple[Tensor | None, ...] = None, None, None
        if step.norm is not None:
            if grad is not None:
                settings = step.norm.eps, step.relu, ctx.adds
                grad, *norm_grads = batch_norm_gradients(of_norm, grad, *settings)  # type: ignore[assignment]
            if others[0] is not None:
                grad = others[0] if grad is None else grad + others[0]
        del saved, of_norm  # They are freed before the next matrices are allocated.
        if grad is None:
            return (None,) * 9

        filters = step.filters
        if torch.is_grad_enabled():  # A second derivative may follow, which must reach the weight.
            filters = ready = step.convolution.as_operands(weight, None)[0]
        features = None
        if needs[1]:
            features = Recomputation(*inputs, *ctx.source) if ctx.source else inputs[0]
        bias = step.convolution.bias
        bias_type = None if bias is None else bias.dtype
        grad_features, grad_weight, grad_bias = multiply_gradients(
            grad, features, filters, ready, bias_type, rulebook, step.layout, needs
        )
        if grad_weight is not None:
            grad_weight = grad_weight.permute(step.axes).reshape(weight.shape)
        if grad_bias is not None:
            grad_bias = grad_bias.view(bias.shape)
        return grad_features, grad_weight, grad_bias, *norm_grads, None, None, None
