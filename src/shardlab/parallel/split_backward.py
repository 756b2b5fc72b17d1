"""A backward pass in two halves: I for the input, now, and W for the weights, later.

For y = x Aᵀ, backward is two matmuls of equal cost: dx = dy A and dA = dyᵀ x. Only dx is
urgent, because the previous stage waits for it. So I computes dx, and saves (x, dy) for W.
The gradients of other parameters, such as norms and embeddings, stay in I.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from shardlab.torch_private import has_gradient_hooks

GradFn = Callable[[], Tensor]  # computes a parameter's gradient when W calls it

# This is not thread-local, because on a GPU autograd runs backward in another thread.
_active: list["SplitBackward"] = []


def defer(param: Tensor, product: GradFn) -> Tensor | None:
    """For the backward of a custom layer: return this as the gradient of `param`.

    During an I, this saves `product` for W and returns None. During a B, it returns `product()`.
    """
    if not _active:
        return product()
    _active[-1].deferred.append((param, product))
    return None


class _InputGradientOnly(torch.autograd.Function):
    """`F.linear`, whose backward hands (x, dy) to `save_for_w` and computes dx alone."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, save_for_w: Callable, _: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.save_for_w = save_for_w
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None, None, None, None]:
        x, weight = ctx.saved_tensors
        ctx.save_for_w(x.detach(), dy)
        dx = dy @ weight.to(dy.dtype) if ctx.needs_input_grad[0] else None  # autocast narrows dy
        return dx, None, None, None, None


class SplitBackward(TorchFunctionMode):
    """Splits a backward pass. In this context, backward computes the input gradients (I).

    Run the forward pass (F) in it too. Later, call `weights()` for the weight gradients (W).
    """

    def __init__(self) -> None:
        super().__init__()
        self.deferred: list[tuple[Tensor, GradFn]] = []

    def __enter__(self) -> Self:
        _active.append(self)
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _active.pop()
        super().__exit__(*error)

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        return (self._linear if func is F.linear else func)(*args, **(kwargs or {}))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not (torch.is_grad_enabled() and weight.requires_grad):
            return F.linear(input, weight, bias)

        def save_for_w(x: Tensor, dy: Tensor) -> None:
            dy = dy.reshape(-1, dy.shape[-1])  # (tokens, out)
            self.deferred.append((weight, lambda: dy.T @ x.reshape(-1, x.shape[-1]).to(dy.dtype)))
            if bias is not None and bias.requires_grad:
                self.deferred.append((bias, lambda: dy.sum(0)))

        # Detached, the parameters get nothing from I. The anchor keeps the layer in the graph
        # even where its input needs no gradient.
        anchor = torch.empty(0, device=weight.device, requires_grad=True)
        detached_bias = None if bias is None else bias.detach()
        return _InputGradientOnly.apply(input, weight.detach(), detached_bias, save_for_w, anchor)

    def weights(self) -> None:
        """Run W. A parameter with hooks gets its gradient through autograd, so the hooks run."""
        views, grads = [], []
        while self.deferred:
            param, product = self.deferred.pop()
            grad = product().to(param.dtype)
            if param.is_leaf and param.grad is not None and not has_gradient_hooks(param):
                param.grad += grad  # all that autograd would do, at a fraction of its cost
            elif param.is_leaf:
                torch.autograd.backward(param, grad)
            else:  # slices of one parameter, such as experts, share a graph: go through it once
                views.append(param)
                grads.append(grad)
        torch.autograd.backward(views, grads)
