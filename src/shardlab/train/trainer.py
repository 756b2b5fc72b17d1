"""One training step under any layout. Each scheme is applied from outside, in this order:

    pipeline                     which layers a rank has
    expert, tensor and context   which slice of each layer, and of the tokens
    data and ZeRO                which shard of that slice its optimizer updates

The first two work on `meta`, so memory is taken only for what is left after them.
"""

import copy
import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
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
from shardlab.model.seams import asks_for
from shardlab.parallel.clipping import clip_factor, squared_norm
from shardlab.parallel.context import apply_context_parallel, cut_batch
from shardlab.parallel.copies import Copies, sum_copies
from shardlab.parallel.data import count_tokens
from shardlab.parallel.engine.buckets import Group
from shardlab.parallel.engine.plans import find_parts, require_roles
from shardlab.parallel.engine.replicas import Replicas
from shardlab.parallel.expert import apply_expert_parallel
from shardlab.parallel.partial import sum_marked
from shardlab.parallel.partition import cut
from shardlab.parallel.pipeline import Pipeline
from shardlab.parallel.precision import (
    DTYPES,
    LossScale,
    MasterWeights,
    accumulate_in_fp32,
    is_emulated,
)
from shardlab.parallel.sequence import apply_sequence_parallel
from shardlab.parallel.shards import piece_of, set_data
from shardlab.parallel.tensor import apply_tensor_parallel, vocab_parallel_loss
from shardlab.parallel.zero import STAGES, Zero1, Zero3, hollow, sum_over_copies
from shardlab.schedule import Action, Schedule
from shardlab.train.layout import Layout, Mesh
from shardlab.train.optimizers import MuonAndAdamW, adamw, block_matrices, require_served

BALANCE_COEFFICIENT = 0.01  # of the experts' balancing loss, as in Switch Transformer


class Trainer:
    """This rank's part of a model, and its optimizer. Every rank builds one, with equal arguments.

    `batch` is the global batch. `model` builds the model from `config`: any class with `embed`,
    `blocks` and `head`, whose layers declare their plans. `weights` defaults to `seeded` ones.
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
        require_served(optimizer, layout)
        self.config, self.layout, self.device, self.dtype = config, layout, device, dtype
        self.batch, self.seq, self.clip, self.optimizer_name = batch, seq, clip, optimizer
        self.scale = LossScale() if dtype == torch.float16 else None
        schedule, balance = layout.fit(config, batch, seq)
        self.mesh = Mesh.of(layout, device)
        if is_emulated(dtype, device) and dist.get_rank() == 0:
            print(
                f"Warning: a {torch.cuda.get_device_name(device)} has no bf16 arithmetic, so torch "
                "emulates it, slowly. Use --precision fp16 on this GPU."
            )

        with on_meta():
            whole = model(config)
        for name, _ in whole.named_buffers():
            raise InputError(f"the trainer cannot fill the buffer {name}: compute it in forward")
        if layout.ep > 1:
            require_roles(whole, find_parts(whole), ["mixture"], "expert parallelism")
        self.canonical = _canonical_names(whole)
        self.shapes = {name: tuple(param.shape) for name, param in whole.named_parameters()}
        stages = cut(whole, balance, layout.recompute)
        self.muon_matrices = block_matrices(whole) if optimizer == "muon" else set()  # by name
        self._blind_to_documents = _first_blind_to_documents(whole)
        # Each stage gets a tied weight of its own, so that its backward alone completes its
        # gradients. The copies are summed afterwards, as they must be across ranks anyway.
        mine = {s: copy.deepcopy(stages[s]) for s in schedule.placement[self.mesh.pp.rank()]}
        self._ranks_with_shard: dict[nn.Parameter, Group] = {}  # under HSDP
        accumulating = schedule.microbatches > 1
        self.replicas = {s: self._parallelize(stage, accumulating) for s, stage in mine.items()}
        self.pipeline = Pipeline(schedule, mine, self.mesh.pp)
        self.pipeline.connect(device)

        self.shards: dict[str, nn.Parameter] = {}  # by one-process name
        self._shard_of: dict[Tensor, nn.Parameter] = {}
        for replicas in self.replicas.values():
            self.shards |= replicas.shards
            self._shard_of |= {p: replicas.shards[n] for n, p in replicas.module.named_parameters()}
        copies = self._count_copies(stages, schedule)
        self._holders: dict[Tensor, int] = {  # the ranks with the parameter, or a shard of it
            piece: copies[self.canonical[name]] * layout.ranks // layout.pp
            for name, piece in self.shards.items()
        }
        make: Callable[..., torch.optim.Optimizer] = adamw
        if optimizer == "muon":
            make = partial(MuonAndAdamW, matrices=self.muon_matrices, dtype=dtype)
        self.optimizer = MasterWeights(self.shards, partial(make, weight_decay=weight_decay))
        self.load(weights or seeded(config, shapes=self.shapes))

    def load(self, weights: Weights) -> None:
        """Take this rank's shards of `weights`. The masters get them unrounded."""
        for name, master in self.optimizer.masters.items():
            master.detach().copy_(piece_of(weights(self.canonical[name]), master))
        self.publish()

    def publish(self) -> None:
        """Bring the stages' weights up to date with the masters."""
        self.optimizer.copy_to_model()
        for replicas in self.replicas.values():
            replicas.publish()

    def step(
        self,
        tokens: Tensor,
        targets: Tensor,
        lr: float,
        documents: Tensor | None = None,
        also_read: Sequence[Tensor] = (),
    ) -> tuple[float, float]:
        """Train on this dp rank's rows, (batch/dp, seq). Returns the loss and gradient norm.

        With `documents`, of the same shape, no token attends to another document's. The scalars in
        `also_read` are read from the device together with the loss, into `self.also_read`.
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
        for replicas in self.replicas.values():
            replicas.publish()
        return loss, norm

    def gradients(
        self, tokens: Tensor, targets: Tensor, scale: float = 1.0, documents: Tensor | None = None
    ) -> float:
        """Leave on every shard its piece of one process's gradient, times `scale`."""
        return self._backward(tokens, targets, scale, documents).item() / scale

    @torch.no_grad()
    def evaluate(self, tokens: Tensor, targets: Tensor, documents: Tensor | None = None) -> Tensor:
        """By forwards alone: the loss summed over all ranks' real tokens, and their count."""
        losses, count = self._run(tokens, targets, documents, scale=None)
        return torch.stack([self._total(losses) * count.clamp(min=1), count])

    def _backward(
        self, tokens: Tensor, targets: Tensor, scale: float, documents: Tensor | None = None
    ) -> Tensor:
        losses, _ = self._run(tokens, targets, documents, scale)
        for replicas in self.replicas.values():
            replicas.wait()
        sum_over_copies(self._ranks_with_shard)
        sum_marked(self.shards.values())
        sum_copies(self._copies_of_shards(), self.mesh.pp)
        return self._total(losses)

    def _run(
        self, tokens: Tensor, targets: Tensor, documents: Tensor | None, scale: float | None
    ) -> tuple[Tensor, Tensor]:
        """The microbatches' shares of the loss times `scale`, and the count of all real tokens."""
        layout, mesh, context = self.layout, self.mesh, {}
        to_gpu = self.device.type == "cuda"  # only in that direction is it safe not to wait
        tokens, targets = (t.to(self.device, non_blocking=to_gpu) for t in (tokens, targets))
        if documents is not None:
            if self._blind_to_documents:
                raise InputError(
                    f"{self._blind_to_documents} needs an argument `documents` to mask them"
                )
            documents = documents.to(self.device, non_blocking=to_gpu)
            context = {"documents": documents, "positions": positions_in(documents)}
        if layout.cp > 1:
            tokens, targets, own = cut_batch(tokens, targets, mesh.cp)
            context["positions"] = context["positions"][:, own] if context else own
        for stage in self.pipeline.stages.values():
            set_balance_weight(stage, (scale or 0) * BALANCE_COEFFICIENT / self.batch)
        count = count_tokens(targets, mesh.replicas).double()
        losses = self.pipeline.step(
            tokens,
            targets,
            self._loss,
            tokens=count.clamp(min=1) / (scale or 1),
            boundary=(self.seq // layout.cp // (layout.tp if layout.sp else 1), self.config.width),
            dtype=self.dtype,
            context=context,
            before=self._before,
            after=self._after,
            sum_copies=False,  # that must wait for the replicas' sums
        )
        return losses, count

    def _total(self, losses: Tensor) -> Tensor:
        loss = losses.double().sum()
        dist.all_reduce(loss)
        return loss / self.layout.tp  # each tp rank has the same loss

    def state_bytes(self) -> int:
        """Weights, masters and optimizer state on this rank, without gradients or activations."""
        moments = (t for state in self.optimizer.optimizer.state.values() for t in state.values())
        held = (*self._shard_of, *self.shards.values(), *self.optimizer.masters.values(), *moments)
        return sum({s.data_ptr(): s.nbytes() for s in (t.untyped_storage() for t in held)}.values())

    def _parallelize(self, stage: nn.Module, accumulating: bool) -> Replicas:
        layout, mesh = self.layout, self.mesh
        if layout.ep > 1 and _mixtures(stage):
            apply_expert_parallel(stage, mesh.ep)
        if layout.tp > 1:
            (apply_sequence_parallel if layout.sp else apply_tensor_parallel)(stage, mesh.tp)
        if layout.cp > 1:
            apply_context_parallel(stage, mesh.cp)
        zero = layout.zero if mesh.replicas.size() > 1 else 0
        allocate = hollow if zero == 3 else torch.empty_like
        for param in stage.parameters():
            set_data(param, allocate(param, device=self.device, dtype=self.dtype))
        if accumulating:
            accumulate_in_fp32(stage)
        return self._replicate(stage, zero)

    def _replicate(self, stage: nn.Module, zero: int) -> Replicas:
        mesh, mixtures = self.mesh, _mixtures(stage) if self.layout.ep > 1 else []
        experts: set[Tensor] = {p for mixture in mixtures for p in mixture.experts.parameters()}
        group, copies = mesh.hybrid or (mesh.replicas, None)
        expert_group, expert_copies = mesh.expert_hybrid or (mesh.expert_replicas, None)
        scheme: Callable[..., Replicas] = STAGES[zero]
        if self.layout.keep_gathered and zero:  # stage 2 that reduces only once is stage 1
            scheme = partial(Zero3, keep_gathered=True) if zero == 3 else Zero1
        replicas = scheme(
            stage, group, groups=dict.fromkeys(experts, expert_group), broadcast=False
        )
        if mesh.hybrid:
            for name, param in stage.named_parameters():
                piece = replicas.shards[name]
                self._ranks_with_shard[piece] = expert_copies if param in experts else copies
        return replicas

    def _loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.layout.tp > 1:
            return vocab_parallel_loss(logits, targets, self.config.vocab, self.mesh.tp)
        return token_loss(logits, targets)

    def _before(self, action: Action) -> None:
        if action.kind in "BW":
            last = action in self.pipeline.last_backwards
            # W delivers the gradient of a stack of experts, or of a tied weight, in several parts.
            self.replicas[action.stage].before_backward(last=last, overlap=action.kind == "B")

    def _after(self, action: Action) -> None:
        if action.kind != "F":
            self.replicas[action.stage].after_backward()

    def _copies_of_shards(self) -> list[Copies]:
        """Under ZeRO, only shards of the copies' gradients are left to sum."""
        return [
            (ranks, [[self._shard_of[param] for param in own] for own in weights])
            for ranks, weights in self.pipeline.copies()
        ]

    def _count_copies(self, stages: list[nn.Module], schedule: Schedule) -> Counter[str]:
        """How often one pipeline holds each parameter: tying doubles it, and so does DualPipe."""
        copies: Counter[str] = Counter()
        for number, stage in enumerate(stages):
            for name, _ in stage.named_parameters():
                copies[self.canonical[name]] += len(schedule.holders(number))
        return copies


def _canonical_names(model: nn.Module) -> dict[str, str]:
    """For each name of a parameter, its first: a tied head goes by the embedding's."""
    first = {param: name for name, param in model.named_parameters()}
    return {name: first[param] for name, param in model.named_parameters(remove_duplicate=False)}


def _first_blind_to_documents(model: Any) -> str | None:
    """A layer that would let a token attend to other documents, whatever it was told."""
    attending = [part.owner for part in find_parts(model) if part.role == "attention"]
    blind = [layer for layer in (*model.blocks, *attending) if not asks_for(layer, "documents")]
    return f"{type(blind[0]).__name__}.forward" if blind else None


def _mixtures(module: nn.Module) -> list[Any]:
    return [part.value for part in find_parts(module) if part.role == "mixture"]
