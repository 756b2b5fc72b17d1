"""ZeRO-3, which torch calls FSDP: a layer's full weights exist only while that layer runs.

Each of N ranks keeps 1/N of every layer's weights, gradients and optimizer state. As in data
parallelism, each rank has different tokens. For each layer:

    forward    all-gather the weights, run the layer, free the weights
    backward   all-gather them again, run the layer's backward, free them, and
               reduce-scatter the gradients, so that each rank gets the sum for its shard

That is three collectives of the model's size per step, where data parallelism needs the equivalent
of two. A step on a `GPT` whose config has `tied=False` looks like this:

    layers = [ShardedLayer(layer) for layer in (model.embed, *model.blocks, model.head)]
    optimizer = torch.optim.AdamW([layer.shard for layer in layers])
    loss = token_loss(model(tokens), targets) / (N * targets.numel())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

The ranks' gradients are summed. We get their mean because the loss is divided by all ranks' tokens.

This file is the plain version, and uses only torch. `shardlab train` uses the general version, in
`engine/zero3.py`. That one also *prefetches*: it gathers the next layer while the current one runs.
It supports tied weights, unused parameters and `state_dict` too.
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup


class ShardedLayer:
    """Shards the parameters of `layer` over `group`, and adds hooks that gather them when needed.

    Every rank must start with the same weights. The layer must return one tensor, share no
    parameter with another layer, and give each of its parameters a gradient in every backward pass.
    """

    def __init__(self, layer: nn.Module, group: ProcessGroup | None = None) -> None:
        self.group = group
        self.params = list(layer.parameters())
        rank, ranks = dist.get_rank(group), dist.get_world_size(group)

        # One flat buffer holds all the layer's weights, so that one collective moves them.
        sizes = [param.numel() for param in self.params]
        self.padding = -sum(sizes) % ranks  # zeros at the end, which make the shards equal
        self._full = self.flatten([param.data for param in self.params])
        chunks = self._full[: sum(sizes)].split(sizes)
        self._views = [chunk.view_as(param) for chunk, param in zip(chunks, self.params)]
        self.shard = nn.Parameter(self._full.chunk(ranks)[rank].clone())  # the optimizer updates it
        self.free()

        layer.register_forward_pre_hook(self.before_forward)
        layer.register_forward_hook(self.after_forward)
        for param in self.params:
            param.register_post_accumulate_grad_hook(self.after_gradient)

    def flatten(self, tensors: list[Tensor]) -> Tensor:
        """Join the layer's weights, or its gradients, into one padded vector."""
        return F.pad(torch.cat([tensor.flatten() for tensor in tensors]), (0, self.padding))

    # In the forward pass, autograd saves its own views of the weights, such as `weight.T`, for the
    # backward pass. They keep the buffer's memory alive, whatever we assign to the parameters. So
    # to free that memory, we resize the buffer's *storage*, which all the views share, to 0 bytes.
    # The views keep their shapes. When we grow the storage and fill it, they are valid again.
    # Assigning to `param.data` makes a parameter point to other memory, and copies nothing.

    def gather(self) -> None:
        """Give the layer its full weights. Every rank must call this at the same point."""
        self._full.untyped_storage().resize_(self._full.numel() * self._full.element_size())
        dist.all_gather_single(self._full, self.shard.data, group=self.group)
        for param, view in zip(self.params, self._views):
            param.data = view

    def free(self) -> None:
        """Release the full weights, and leave the layer with empty parameters."""
        for param in self.params:
            param.data = param.new_empty(0)  # reading a view of freed storage would crash Python
        self._full.untyped_storage().resize_(0)

    # The four hooks, in the order in which they run.

    def before_forward(self, layer: nn.Module, inputs: object) -> None:
        if any(param.grad is not None for param in self.params):  # `after_gradient` never finished
            raise RuntimeError(f"a parameter of this {type(layer).__name__} got no gradient")
        self.gather()

    def after_forward(self, layer: nn.Module, inputs: object, output: Tensor) -> Tensor:
        self.free()
        if output.requires_grad:  # False under torch.no_grad(), where no backward will follow
            output.register_hook(self.before_backward)
        return output.clone()  # the hook could be lost if the caller changed `output` in place

    def before_backward(self, grad_output: Tensor) -> None:
        """Runs when the gradient of the layer's output is ready, just before the layer needs it."""
        self.gather()

    def after_gradient(self, _param: Tensor) -> None:
        """Runs each time that a parameter gets its gradient, and acts after the last of them.

        Autograd computes an operation's input and weight gradients together. So when all the
        weights have their gradients, no operation needs the weights any more.
        """
        grads = [param.grad for param in self.params if param.grad is not None]
        if len(grads) < len(self.params):
            return
        self.free()
        summed = torch.empty_like(self.shard)
        dist.reduce_scatter_single(summed, self.flatten(grads), group=self.group)
        # Add to the gradient of earlier microbatches, if there were any.
        self.shard.grad = summed if self.shard.grad is None else self.shard.grad + summed
        for param in self.params:
            param.grad = None  # frees the full gradient
