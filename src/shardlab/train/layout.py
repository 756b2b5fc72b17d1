"""The number of ranks on each axis of the mesh, and the process groups of those axes."""

import math
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import init_device_mesh

from shardlab.errors import InputError
from shardlab.model import Config
from shardlab.parallel.engine.sizes import require_length_divides, require_ranks_divide
from shardlab.parallel.partition import check_balance, even_balance
from shardlab.schedule import GENERATORS, Schedule, load

_AXES = ("pp", "dp", "cp", "tp")


@dataclass(frozen=True)
class Layout:
    """How a job is split over its ranks. The fields are the flags of `shardlab train`.

    `pp`, `dp`, `cp` and `tp` are the sizes of the pipeline, data, context and tensor axes.
    Their product is the number of ranks. `ep` of the dp ranks shard the experts. `sp` adds sequence
    parallelism, and `zero` is ZeRO's stage.
    """

    pp: int = 1
    dp: int = 1
    cp: int = 1
    tp: int = 1
    ep: int = 1  # uses ranks of the dp axis, so it adds no ranks
    sp: bool = False
    zero: int = 0
    schedule: str | Schedule = "1f1b"  # a generator's name, a CSV file, or a Schedule
    chunks: int | None = None
    microbatches: int | None = None  # per data-parallel rank
    balance: tuple[int, ...] | None = None
    recompute: bool = False
    shard_size: int | None = None  # HSDP: ZeRO shards over this many of the dp × cp ranks
    keep_gathered: bool = False  # ZeRO neither reshards nor reduces between microbatches

    def __post_init__(self) -> None:
        for flag in ("pp", "dp", "cp", "tp", "ep", "chunks", "microbatches", "shard_size"):
            if (size := getattr(self, flag)) is not None and size < 1:
                raise InputError(f"--{flag.replace('_', '-')} must be 1 or more, not {size}")
        if self.zero not in range(4):
            raise InputError(f"--zero must be 0, 1, 2 or 3, not {self.zero}")
        if self.sp and self.tp == 1:
            raise InputError("--sp splits the sequence among tensor-parallel ranks: add --tp 2")
        if self.keep_gathered and self.zero < 2:
            raise InputError("--keep-gathered changes only ZeRO-2 and 3: add --zero 3, or omit it")
        if self.shard_size and not self.zero:
            raise InputError("--shard-size says how far ZeRO shards: add --zero 1, 2 or 3")
        if self.shard_size and (replicas := self.dp * self.cp) % self.shard_size:
            raise InputError(
                f"--shard-size {self.shard_size} must divide dp × cp, which is {replicas}"
            )

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.cp * self.tp

    @property
    def schedule_label(self) -> str:
        """The schedule's name and chunks, such as "1f1b" or "interleaved × 4"."""
        name = self.schedule.name if isinstance(self.schedule, Schedule) else self.schedule
        return f"{name} × {self.chunks}" if self.chunks else name

    def __str__(self) -> str:
        sizes = [f"{axis} {size}" for axis in _AXES if (size := getattr(self, axis)) > 1]
        extras = [f"ep {self.ep}"] * (self.ep > 1) + ["sp"] * self.sp
        extras += [f"ZeRO-{self.zero}"] * (self.zero > 0) + ["recompute"] * self.recompute
        extras += [f"shards of {self.shard_size}"] * bool(self.shard_size)
        extras += ["kept gathered"] * self.keep_gathered
        return ", ".join([" × ".join(sizes) or "one rank", *extras])

    def fit(self, config: Config, batch: int, seq: int) -> tuple[Schedule, list[int]]:
        """Return the job's schedule and balance, or raise an `InputError` that says what fits."""
        self._check_sizes(config, batch, seq)
        rows = batch // self.dp
        schedule = self._schedule(rows)
        if schedule.microbatches > rows:
            raise InputError(
                f"{schedule.microbatches} microbatches need as many sequences per rank, and there "
                f"are {rows}: use --batch {schedule.microbatches * self.dp} or fewer microbatches"
            )
        balance = list(self.balance or even_balance(config.layers, schedule.stages))
        check_balance(balance, config.layers, schedule.stages)
        return schedule, balance

    def _schedule(self, rows: int) -> Schedule:
        if isinstance(self.schedule, Schedule):
            if (ranks := self.schedule.ranks) != self.pp:
                raise InputError(f"the schedule is for {ranks} ranks: use --pp {ranks}")
            return self.schedule
        microbatches, name = self.microbatches, self.schedule.lower()
        if microbatches is None and name in GENERATORS:  # the fewest that fill the pipeline
            microbatches = 2 * self.pp if name.startswith("dualpipe") else min(self.pp, rows)
        return load(self.schedule, self.pp, microbatches, self.chunks)

    def _check_sizes(self, config: Config, batch: int, seq: int) -> None:
        if seq > config.positions:
            raise InputError(
                f"the model has {config.positions} positions: use --seq {config.positions} or less"
            )
        config.require_no_window(seq)
        require_ranks_divide(batch, "sequences of a batch", self.dp)
        require_ranks_divide(config.heads, "heads", self.tp)
        if self.ep > 1:
            if not config.experts:
                raise InputError("--ep shards experts and this model has none: try tiny-moe")
            require_ranks_divide(config.experts, "experts", self.ep)
            if self.dp % self.ep:
                raise InputError(
                    f"--ep {self.ep} must divide --dp {self.dp}, whose ranks it uses: "
                    f"try --dp {self.dp + -self.dp % self.ep}"
                )
        if self.cp > 1:
            require_length_divides(seq, 2 * self.cp, "two for each --cp rank")
        if self.sp:
            require_length_divides(seq, self.cp * self.tp, "one for each --cp and --sp rank")


@dataclass(frozen=True)
class Mesh:
    """This rank's process groups. The last axes have consecutive ranks, which share a node."""

    pp: ProcessGroup
    dp: ProcessGroup
    cp: ProcessGroup
    tp: ProcessGroup
    ep: ProcessGroup
    replicas: ProcessGroup  # dp × cp: ranks with the same weights and different tokens
    expert_replicas: ProcessGroup  # dp/ep × cp: the same experts
    # HSDP splits each of those two: (the ranks that shard one replica, those with the same shard).
    hybrid: tuple[ProcessGroup, ProcessGroup] | None = None
    expert_hybrid: tuple[ProcessGroup, ProcessGroup] | None = None

    @classmethod
    def of(cls, layout: Layout, device: torch.device) -> "Mesh":
        if layout.ranks != dist.get_world_size():
            raise InputError(
                f"pp × dp × cp × tp is {layout.ranks}, but {dist.get_world_size()} ranks started"
            )
        pp, dp, cp, tp, ep = layout.pp, layout.dp, layout.cp, layout.tp, layout.ep
        # Every NCCL group takes GPU memory, even a group of one rank. So one such group serves
        # for all the axes of size 1.
        sizes = {axis: size for axis, size in zip(_AXES, (pp, dp, cp, tp)) if size > 1}
        mesh = init_device_mesh(device.type, (*sizes.values(), 1), mesh_dim_names=(*sizes, "alone"))
        alone = mesh.get_group("alone")
        grid = mesh.mesh.view(pp, dp // ep, ep, cp, tp)
        axes = ("pp", "dp_outer", "ep", "cp", "tp")  # dp is dp_outer × ep

        def rank_sets(*varying: str) -> torch.Tensor:
            """A matrix with one row for each set of ranks that differ only on these axes."""
            dims = tuple(axes.index(axis) for axis in varying)
            rows = grid.movedim(dims, tuple(range(-len(dims), 0))).flatten(-len(dims))
            return rows.flatten(0, -2)

        def own_group(rows: torch.Tensor) -> ProcessGroup:
            if rows.size(1) == 1:
                return alone
            return dist.new_subgroups_by_enumeration(rows.tolist())[0]

        def across(*varying: str) -> ProcessGroup:
            return own_group(rank_sets(*varying))

        def split(*varying: str) -> tuple[ProcessGroup, ProcessGroup] | None:
            if layout.shard_size is None:
                return None
            rows = rank_sets(*varying)
            size = math.gcd(layout.shard_size, rows.size(1))  # an expert has fewer replicas
            blocks = rows.unflatten(1, (-1, size))  # consecutive ranks shard a replica
            return own_group(blocks.flatten(0, 1)), own_group(blocks.mT.flatten(0, 1))

        own = {axis: mesh.get_group(axis) if axis in sizes else alone for axis in _AXES}
        return cls(
            **own,
            ep=across("ep"),
            replicas=across("dp_outer", "ep", "cp"),
            expert_replicas=across("dp_outer", "cp"),
            hybrid=split("dp_outer", "ep", "cp"),
            expert_hybrid=split("dp_outer", "cp"),
        )
