"""One training step under any layout, with every strategy of the course.

pipeline parallelism                    decides which layers a rank has
expert, tensor and context parallelism  which shard of each layer, and which tokens
data parallelism and ZeRO               which part of that shard the rank's optimizer updates
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shardlab.errors import InputError
from shardlab.model import (
    GPT,
    Config,
    Weights,
    on_meta,
    positions_in,
    seeded,
    set_balance_weight,
    token_loss,
)
from shardlab.parallel.clipping import clip_factor, squared_norm
from shardlab.parallel.context import cut_batch
from shardlab.parallel.copies import Copies, sum_copies
from shardlab.parallel.data import count_tokens
from shardlab.parallel.engine.buckets import Group
from shardlab.parallel.engine.layer_context import accepts
from shardlab.parallel.engine.plans import find_parts, require_roles
from shardlab.parallel.engine.replicas import Replicas
from shardlab.parallel.partial import sum_marked
from shardlab.parallel.partition import cut
from shardlab.parallel.pipeline import Pipeline
from shardlab.parallel.precision import DTYPES, LossScale, MasterWeights, lacks_hardware_support
from shardlab.parallel.shards import piece_of
from shardlab.parallel.tensor import vocab_parallel_loss
from shardlab.parallel.zero import sum_over_copies
from shardlab.schedule import Action
from shardlab.train import parallelize
from shardlab.train.layout import Layout, Mesh
from shardlab.train.optimizers import block_matrices, check_optimizer, make_optimizer

BALANCE_COEFFICIENT = 0.01  # of the auxiliary load-balancing loss, as in Switch Transformer


class Trainer:
    """This rank's part of a model, and its optimizer. Every rank builds one, with equal arguments.

    `batch` is the global batch size, and `seq` the sequence length. `clip` limits the gradient
    norm, unless it is 0. `model(config)` builds the model: any module with `embed`, `blocks` and
    `head`, whose layers have a `parallel_plan`. `weights` defaults to `seeded(config)`.
    `optimizer` is "adamw", or "muon" for Muon on the blocks' matrices and AdamW on the rest.
    """

    def __init__(
        self,
        config: Config,
        layout: Layout,
        device: torch.device,
        *,
        batch: int,
        seq: int,
        weights: Weights | None = None,
        dtype: torch.dtype = DTYPES["fp32"],
        weight_decay: float = 0.0,
        clip: float = 0.0,
        model: Callable[[Config], nn.Module] = GPT,
        optimizer: str = "adamw",
    ) -> None:
        check_optimizer(optimizer, layout)
        self.config, self.layout, self.device, self.dtype = config, layout, device, dtype
        self.batch, self.seq, self.clip, self.optimizer_name = batch, seq, clip, optimizer
        self.scale = LossScale() if dtype == torch.float16 else None
        schedule, balance = layout.fit(config, batch, seq)
        self.mesh = mesh = Mesh.of(layout, device)
        _warn_of_slow_dtype(dtype, device)

        # 1. Build the full model on `meta`, where it takes no memory.
        full = _build_on_meta(model, config, layout)
        self.canonical = _canonical_names(full)
        self.shapes = {name: tuple(param.shape) for name, param in full.named_parameters()}
        self.muon_matrices = block_matrices(full) if optimizer == "muon" else set()  # their names
        self._ignores_documents = _layer_that_ignores_documents(full)

        # 2. Apply each strategy, from the outermost to the innermost.
        all_stages = cut(full, balance, recompute=layout.recompute)
        stages = parallelize.local_stages(all_stages, schedule, mesh)
        zero = layout.zero if mesh.replicas.size() > 1 else 0
        self.replicas: dict[int, Replicas] = {}
        for number, stage in stages.items():
            parallelize.shard_experts(stage, layout, mesh)
            parallelize.shard_matrices(stage, layout, mesh)
            parallelize.shard_context(stage, layout, mesh)
            parallelize.allocate(stage, zero, device, dtype, schedule.microbatches)
            self.replicas[number] = parallelize.replicate(stage, zero, layout, mesh)
        self.pipeline = Pipeline(schedule, stages, mesh.pp)
        self.pipeline.connect(device)
        self._reduced_in_bubble = _backward_before_bubble(self.pipeline, layout)

        # 3. Build the optimizer over this rank's shards, and load the weights.
        self._collect_shards(all_stages)
        make = make_optimizer(optimizer, weight_decay, self.muon_matrices, dtype)
        self.optimizer = MasterWeights(self.shards, make)
        self.load(weights or seeded(config, shapes=self.shapes))

    def _collect_shards(self, all_stages: list[nn.Module]) -> None:
        """Index the shards of all local stages, and note which other ranks hold each of them."""
        self.shards: dict[str, nn.Parameter] = {}  # by the parameter's name in the full model
        self._shard_of: dict[Tensor, nn.Parameter] = {}
        self._shard_replicas: dict[nn.Parameter, Group] = {}
        for replicas in self.replicas.values():
            self.shards |= replicas.shards
            self._shard_of |= {p: replicas.shards[n] for n, p in replicas.module.named_parameters()}
            self._shard_replicas |= parallelize.shard_replicas(replicas, self.layout, self.mesh)
        copies: Counter[str] = Counter()  # in one pipeline: tying doubles it, and so does DualPipe
        for number, stage in enumerate(all_stages):
            for name, _ in stage.named_parameters():
                copies[self.canonical[name]] += len(self.pipeline.schedule.holders(number))
        self._holders: dict[Tensor, int] = {  # the ranks with the parameter, or a shard of it
            shard: copies[self.canonical[name]] * self.layout.ranks // self.layout.pp
            for name, shard in self.shards.items()
        }

    def load(self, weights: Weights) -> None:
        """Load this rank's shards of `weights`. The master weights keep their full precision."""
        for name, master in self.optimizer.masters.items():
            master.detach().copy_(piece_of(weights(self.canonical[name]), master))
        self.publish()

    def publish(self) -> None:
        """Copy the master weights into the model."""
        self.optimizer.copy_to_model()
        for replicas in self.replicas.values():
            replicas.publish()

    def gather_weights(self, *, overlap: bool = False) -> None:
        """End a step: under ZeRO-1 and 2, all-gather the updated weights.

        With `overlap`, on NCCL, the all-gathers only start, and run during the next forward pass.
        """
        on_nccl = self.device.type == "cuda" and "nccl" in dist.get_backend()
        for _, replicas in sorted(self.replicas.items()):
            replicas.publish(overlap=overlap and on_nccl)

    def step(
        self,
        tokens: Tensor,
        targets: Tensor,
        lr: float,
        documents: Tensor | None = None,
        also_read: Sequence[Tensor] = (),
        *,
        overlap: bool = False,
    ) -> tuple[float, float]:
        """Train on this dp rank's sequences, (batch/dp, seq). Returns the loss and gradient norm.

        With `documents`, of the same shape, no token attends to another document's. The scalars in
        `also_read` are read from the device together with the loss, into `self.also_read`.
        `overlap` is passed to `gather_weights`.
        """
        while True:
            scale = self.scale.value if self.scale else 1.0
            scaled_loss = self._backward(tokens, targets, scale, documents)
            scaled_norm = squared_norm(self.shards.values(), holders=self._holders).sqrt()
            # The step's one read from the device: whether to update is the host's decision.
            values = torch.stack([scaled_loss, scaled_norm, *also_read]).tolist()
            loss, norm, self.also_read = values[0] / scale, values[1] / scale, values[2:]
            usable = self.scale.update(norm) if self.scale else math.isfinite(norm)
            if usable:
                break
            self.optimizer.zero_grad()  # and try the batch again at half the scale
            if scale <= 1:
                raise InputError(
                    f"training has diverged (loss {loss:.4g}, gradient norm {norm}): lower --lr"
                )
        for group in self.optimizer.optimizer.param_groups:
            group["lr"] = lr
        self.optimizer.step(clip_factor(norm, self.clip) / scale)
        self.gather_weights(overlap=overlap)
        return loss, norm

    def gradients(
        self, tokens: Tensor, targets: Tensor, scale: float = 1.0, documents: Tensor | None = None
    ) -> float:
        """Compute each shard's gradient times `scale`, without an update. Returns the loss."""
        return self._backward(tokens, targets, scale, documents).item() / scale

    @torch.no_grad()
    def evaluate(self, tokens: Tensor, targets: Tensor, documents: Tensor | None = None) -> Tensor:
        """Return the loss summed over all ranks' tokens, and the count of those tokens."""
        losses, count = self._run_pipeline(tokens, targets, documents, scale=None)
        return torch.stack([self._total_loss(losses) * count.clamp(min=1), count])

    def _backward(
        self, tokens: Tensor, targets: Tensor, scale: float, documents: Tensor | None
    ) -> Tensor:
        """Run all the microbatches, and then sum the gradients along each mesh axis."""
        losses, _ = self._run_pipeline(tokens, targets, documents, scale)
        if self._reduced_in_bubble:
            self.replicas[self._reduced_in_bubble.stage].after_backward()
        for replicas in self.replicas.values():
            replicas.wait()  # over dp and cp: every gradient
        sum_over_copies(self._shard_replicas)  # under HSDP: over the replicas of each shard
        sum_marked(self.shards.values())  # over tp: the gradients that are partial sums
        sum_copies(self._copies_of_shards(), self.mesh.pp)  # over pp: tied weights and DualPipe's
        return self._total_loss(losses)

    def _run_pipeline(
        self, tokens: Tensor, targets: Tensor, documents: Tensor | None, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """Return each microbatch's loss times `scale`, and the number of tokens on all ranks."""
        layout, mesh, context = self.layout, self.mesh, {}
        to_gpu = self.device.type == "cuda"  # only in that direction is it safe not to wait
        tokens, targets = (t.to(self.device, non_blocking=to_gpu) for t in (tokens, targets))
        if documents is not None:
            if layer := self._ignores_documents:
                raise InputError(f"{layer} needs an argument `documents` to mask them")
            documents = documents.to(self.device, non_blocking=to_gpu)
            context = {"documents": documents, "positions": positions_in(documents)}
        # Not over `mesh.replicas`, where it would wait behind the all-gathers of all the weights.
        count = count_tokens(targets, mesh.dp).double()
        if layout.cp > 1:
            tokens, targets, local = cut_batch(tokens, targets, mesh.cp)
            context["positions"] = context["positions"][:, local] if context else local
        for stage in self.pipeline.stages.values():
            set_balance_weight(stage, (scale or 0) * BALANCE_COEFFICIENT / self.batch)
        losses = self.pipeline.step(
            tokens,
            targets,
            self._loss,
            tokens=count.clamp(min=1) / (scale or 1),
            boundary=(self.seq // layout.cp // (layout.tp if layout.sp else 1), self.config.width),
            dtype=self.dtype,
            context=context,
            before=self._before_action,
            after=self._after_action,
            sum_copies=False,  # `_backward` does it, after the data-parallel sums
        )
        return losses, count

    def _total_loss(self, losses: Tensor) -> Tensor:
        loss = losses.double().sum()
        dist.all_reduce(loss)
        return loss / self.layout.tp  # each tp rank has the same loss

    def state_bytes(self) -> int:
        """The bytes of weights, master weights and optimizer state on this rank."""
        moments = (t for state in self.optimizer.optimizer.state.values() for t in state.values())
        held = (*self._shard_of, *self.shards.values(), *self.optimizer.masters.values(), *moments)
        return sum({s.data_ptr(): s.nbytes() for s in (t.untyped_storage() for t in held)}.values())

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.layout.tp > 1:
            return vocab_parallel_loss(logits, targets, self.config.vocab, self.mesh.tp)
        return token_loss(logits, targets)

    def _before_action(self, action: Action) -> None:
        if action.kind in "BW":
            last = action in self.pipeline.last_backwards
            # W delivers the gradient of a stack of experts, or of a tied weight, in several parts.
            overlap = action.kind == "B" and action != self._reduced_in_bubble
            self.replicas[action.stage].before_backward(last=last, overlap=overlap)

    def _after_action(self, action: Action) -> None:
        if action.kind != "F" and action != self._reduced_in_bubble:
            self.replicas[action.stage].after_backward()

    def _copies_of_shards(self) -> list[Copies]:
        """`Pipeline.copies`, with each parameter replaced by the shard that has its gradient."""
        return [
            (ranks, [[self._shard_of[param] for param in own] for own in weights])
            for ranks, weights in self.pipeline.copies()
        ]


def _backward_before_bubble(pipeline: Pipeline, layout: Layout) -> Action | None:
    """This rank's last action, if its gradients should be reduced only after its result is sent.

    In the cool-down, every earlier stage waits for that backward pass, and this rank is idle after
    it. So reducing later costs nothing, if the rank holds the full gradients anyway.
    """
    *_, last = pipeline.schedule.actions(pipeline.rank)
    holds_full_gradients = layout.zero < 2 or layout.keep_gathered
    is_awaited = layout.pp > 1 and last.kind == "B" and last.stage > 0
    return (
        last if is_awaited and holds_full_gradients and pipeline.schedule.microbatches > 1 else None
    )


def _warn_of_slow_dtype(dtype: torch.dtype, device: torch.device) -> None:
    if lacks_hardware_support(dtype, device) and dist.get_rank() == 0:
        print(
            f"Warning: a {torch.cuda.get_device_name(device)} has no bf16 arithmetic, so torch "
            "emulates it, slowly. Use --precision fp16 on this GPU."
        )


def _build_on_meta(
    model: Callable[[Config], nn.Module], config: Config, layout: Layout
) -> nn.Module:
    with on_meta():
        full = model(config)
    for name, _ in full.named_buffers():
        raise InputError(f"the trainer cannot fill the buffer {name}: compute it in forward")
    if layout.ep > 1:
        require_roles(full, find_parts(full), ["mixture"], "expert parallelism")
    return full


def _canonical_names(model: nn.Module) -> dict[str, str]:
    """Map each parameter name to its first name. They differ only for a tied head."""
    first = {param: name for name, param in model.named_parameters()}
    return {name: first[param] for name, param in model.named_parameters(remove_duplicate=False)}


def _layer_that_ignores_documents(model: Any) -> str | None:
    """Name a layer that takes no `documents`, and so cannot apply the document mask."""
    attending = [part.owner for part in find_parts(model) if part.role == "attention"]
    ignoring = [layer for layer in (*model.blocks, *attending) if not accepts(layer, "documents")]
    return f"{type(ignoring[0]).__name__}.forward" if ignoring else None
