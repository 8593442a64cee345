"""The layouts that the pins and the engine allow, as a tree of choices."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar, get_args

from meshfit.errors import MeshfitError
from meshfit.training import features
from meshfit.training.assignment import even_counts
from meshfit.training.job import Pins
from meshfit.training.layout import ContextKind, Layout, Schedule, Split
from meshfit.training.setting import Setting
from meshfit.units import ceil_div, plural

T = TypeVar("T")
# The search leaves a context rank at least this many tokens of a sample.
_FEWEST_TOKENS = 256
_USUAL_TOKENS, _USUAL_TP = 4096, 16
_CHUNKS = (2, 3, 4, 5, 6, 8, 10, 12, 16, 20)
_WIDTHS = ("dp", "tp", "pp", "cp", "layers_per_stage")


def _divisors(number: int, most: int) -> list[int]:
    return [n for n in range(1, min(number, most) + 1) if number % n == 0]


def _or_pinned(pinned: T | None, choices: Iterable[T]) -> Iterable[T]:
    return choices if pinned is None else [pinned]


@dataclass(frozen=True)
class Space:
    setting: Setting
    pins: Pins
    # Whose limits hold, where not the setting's engine's: `features.RUNTIME`.
    runner: str | None = None
    # The pins describe a run that took place, so no limit applies to them, and what they leave
    # open is filled in as that engine's users would.
    observed: bool = False

    def layouts(self) -> Iterator[Layout]:
        """Every leaf of the tree."""
        found: Iterable[Layout] = self.widths
        for level in (
            self.with_experts,
            self.with_micro_batch,
            self.with_sharding,
            self.with_schedule,
        ):
            found = itertools.chain.from_iterable(map(level, found))
        return iter(found)

    @cached_property
    def widths(self) -> list[Layout]:
        """The ways to use every device."""
        pins, model, size = self.pins, self.setting.model, self.setting.cluster.size
        tps = [tp for tp in _divisors(size, model.fewest_heads) if model.fewest_heads % tp == 0]
        if pins.dp and pins.stages:  # Together they fix tp, as a pin of its own would.
            tps = _divisors(size, model.fewest_heads)
        most_cp = max(1, self.setting.job.longest // _FEWEST_TOKENS)
        deepest = model.layers // (pins.virtual_stages or 1 + (pins.schedule == "interleaved"))
        found = (
            Layout(size // (tp * cp * pp), pp, split)
            for tp in _or_pinned(pins.tp, tps)
            for cp in _or_pinned(pins.cp, _divisors(size // tp, most_cp))
            for split in self._splits(tp, cp)
            for pp in _or_pinned(pins.stages, _divisors(size // (tp * cp), deepest))
            if size % (tp * cp * pp) == 0 and pins.dp in (None, size // (tp * cp * pp))
        )
        pipelined = pins.layout.chunks > 1 or pins.schedule not in (None, "1f1b")
        return list(self._allowed(at for at in found if at.pp > 1 or not pipelined or pins.stages))

    def _splits(self, tp: int, cp: int) -> Iterator[Split]:
        pins, heads = self.pins, ceil_div(self.setting.model.fewest_heads, tp)
        # Sequence parallelism is used wherever the engine has it, and the length divides.
        usual = self.setting.engine.sequence_parallel and self.setting.job.seq_len % (tp * cp) == 0
        ways = [True] if tp == 1 else _or_pinned(pins.sequence_parallel, [usual])
        kinds: Iterable[ContextKind] = _or_pinned(
            pins.cp_kind, get_args(ContextKind)[: 1 if self.observed else 2]
        )
        for by_token in ways:
            for kind in kinds if cp > 1 else get_args(ContextKind)[:1]:
                if kind == "ring" or heads % cp == 0:
                    yield Split(tp, cp, sequence_parallel=by_token, cp_kind=kind)

    def with_experts(self, layout: Layout) -> Iterator[Layout]:
        pins, experts, split = self.pins, self.setting.model.fewest_experts, layout.split
        if not experts:
            return iter([layout])
        node = max(len(group.devices) for group in self.setting.cluster.groups)
        size = layout.stage_size
        expert_tps = _divisors(size, max(node, split.tp))
        if self.observed:
            expert_tps = [1 if (pins.ep or 1) > 1 else split.tp]
        return self._allowed(
            layout._replace(split=split._replace(ep=ep, expert_tp=expert_tp))
            for expert_tp in _or_pinned(pins.expert_tp, expert_tps)
            for ep in _or_pinned(pins.ep, _divisors(size // expert_tp, experts))
            if size % (ep * expert_tp) == 0
        )

    def with_micro_batch(self, layout: Layout) -> Iterator[Layout]:
        """For each number of micro-batches, the smallest size that gives it; smallest first."""
        job = self.setting.job
        rows = ceil_div(job.global_batch, layout.dp)
        sizes = {ceil_div(rows, count) for count in range(1, int(rows**0.5) + 2)}
        sizes = (
            set(range(1, rows + 1)) if job.lengths else sizes | set(range(1, int(rows**0.5) + 1))
        )
        by_count = {
            tuple(even_counts(job, layout.dp, size)): size for size in sorted(sizes, reverse=True)
        }
        chosen = _or_pinned(self.pins.micro_batch, sorted(by_count.values()))
        return self._allowed(layout._replace(micro_batch=size) for size in chosen)

    def with_schedule(self, layout: Layout) -> Iterator[Layout]:
        pins = self.pins
        if layout.pp == 1:
            return iter([layout])
        most = min(pins.layers_per_stage or [self.setting.model.layers // layout.pp])
        schedules: Sequence[Schedule] = (
            ("1f1b", "interleaved") if self.observed else get_args(Schedule)
        )
        return self._allowed(
            layout._replace(schedule=schedule, chunks=chunks)
            for schedule in _or_pinned(pins.schedule, schedules)
            for chunks in _or_pinned(
                pins.virtual_stages, _CHUNKS if schedule == "interleaved" else [1]
            )
            if chunks <= most
            and (schedule == "zero-bubble" or (chunks > 1) == (schedule == "interleaved"))
        )

    def highest_zero(self, layout: Layout) -> int:
        levels = (zero for zero in (3, 2, 1) if self.allows(layout._replace(zero=zero)))
        return next(levels, 0) if self.pins.zero is None else self.pins.zero

    def most_chunks(self, layout: Layout) -> int:
        """That `with_schedule` may give."""
        if layout.pp == 1 or self.pins.schedule in ("1f1b", "gpipe") or not self._interleaves:
            return 1
        return self.pins.virtual_stages or min(_CHUNKS[-1], self.setting.model.layers // layout.pp)

    @cached_property
    def _interleaves(self) -> bool:
        return all(feature.name != "interleaved stages" for feature in self._forbidden)

    @cached_property
    def defers(self) -> bool:
        """Whether `with_schedule` may give the zero-bubble schedule."""
        forbidden = any("zero-bubble" in feature.name for feature in self._forbidden)
        return self.pins.schedule in (None, "zero-bubble") and not forbidden

    def with_sharding(self, layout: Layout) -> Iterator[Layout]:
        """Among all the replicas, or among those of one node or fast domain; and how to recompute."""
        pins, group = self.pins, self.setting.cluster.groups[0]
        near = {size // layout.split.tp for size in (len(group.devices), group.fast_domain)}
        widths = [None, *(n for n in sorted(near) if 1 < n < layout.copies and not self.observed)]
        return self._allowed(
            layout._replace(zero=zero, shard_width=width, selective=selective)
            for selective in ([False, True] if pins.recompute is None else [pins.layout.selective])
            for zero in _or_pinned(pins.zero, range(4 if layout.copies > 1 else 1))
            for width in (
                _or_pinned(pins.shard_width, widths) if zero or pins.shard_width else [None]
            )
            if layout.copies % (width or 1) == 0 and self._experts_shard_evenly(layout, width)
        )

    def _experts_shard_evenly(self, layout: Layout, width: int | None) -> bool:
        spread, near = layout.split.ep * layout.split.expert_tp, (width or 0) * layout.split.tp
        return near % spread == 0 or spread % near == 0

    def odd_widths(self, layout: Layout) -> bool:
        """Tensor ranks that the network joins, or context ranks with few tokens each."""
        pins, split, group = self.pins, layout.split, self.setting.cluster.groups[0]
        near = max(len(group.devices), min(group.fast_domain, _USUAL_TP))
        short = split.cp > max(1, self.setting.job.longest // _USUAL_TOKENS)
        return (pins.tp is None and split.tp > near) or (pins.cp is None and short)

    def odd_experts(self, layout: Layout) -> bool:
        """Experts that are split though each rank could have fewer of them."""
        most = math.gcd(
            layout.stage_size // layout.split.expert_tp, self.setting.model.fewest_experts or 1
        )
        few = self.pins.ep is None and layout.split.ep < min(
            most, len(self.setting.cluster.groups[0].devices)
        )
        split = self.pins.expert_tp is None and layout.split.expert_tp > 1
        return few or (split and layout.split.ep < self.setting.model.fewest_experts)

    def odd_micro_batch(self, layout: Layout) -> bool:
        """Other than all the rows at once, or a power of 2."""
        size, rows = layout.micro_batch, ceil_div(self.setting.job.global_batch, layout.dp)
        return self.pins.micro_batch is None and size != rows and size.bit_count() > 1

    def odd_schedule(self, layout: Layout) -> bool:
        if self.pins.schedule is None and layout.schedule == "gpipe":
            return True
        return self.pins.virtual_stages is None and layout.chunks not in (1, 2, 4, 8)

    def allows(self, layout: Layout) -> bool:
        return not any(feature.used(layout, self.setting) for feature in self._forbidden)

    def _allowed(self, layouts: Iterable[Layout]) -> Iterator[Layout]:
        return filter(self.allows, layouts) if self._forbidden else iter(layouts)

    @cached_property
    def _forbidden(self) -> list[features.Feature]:
        missing = features.missing_from(self.runner or self.setting.engine.name)
        if not self.observed:
            return missing
        return [feature for feature in missing if not feature.used(self.pins.layout, self.setting)]

    def check(self) -> None:
        """Refuses pins that no layout can meet."""
        self._check_sizes()
        if any(True for _ in self.layouts()):
            return
        pins, size, runner = (
            self.pins,
            self.setting.cluster.size,
            self.runner or self.setting.engine.name,
        )
        free = Space(self.setting, pins)
        vars(free)["_forbidden"] = []
        fewest = min(
            (
                [f for f in self._forbidden if f.used(at, self.setting)]
                for _, at in zip(range(20000), free.layouts(), strict=False)
            ),
            key=len,
            default=None,
        )
        flags = " ".join(pins.flags.values())
        if fewest:
            asked = flags or f"A batch of {self.setting.job.global_batch}"
            fix = "Change or drop a pin" if flags else "Change --global-batch or the cluster"
            if fewest[0].pin == "precision":
                asked, fix = f"--precision {self.setting.job.precision}", "Choose another"
            raise MeshfitError(
                f"{asked} on {plural(size, 'device')} needs {' and '.join(f.name for f in fewest)}, "
                f"which {runner} cannot run. {fix}."
            )
        if not free.widths:
            flags = " ".join(pins.flags[name] for name in _WIDTHS if name in pins.flags) or flags
        raise MeshfitError(
            f"{flags} cannot be met on {plural(size, 'device')}: dp x tp x pp x cp must equal "
            f"{size}, ep x expert-tp must divide dp x tp x cp, shard-width must divide dp x cp, "
            f"and each chunk needs one of the {self.setting.model.layers} layers. Change or drop a pin."
        )

    def _check_sizes(self) -> None:
        pins, model, job = self.pins, self.setting.model, self.setting.job
        flags = pins.flags
        limits = (
            ("pp", model.layers, "layers"),
            ("tp", model.fewest_heads, "heads"),
            ("cp", job.seq_len, "tokens"),
            ("ep", max(model.fewest_experts, 1), "experts"),
            ("recompute", model.layers, "layers"),
        )
        if not model.fewest_experts:
            for name in ("ep", "expert_tp"):
                if (getattr(pins, name) or 1) > 1:
                    raise MeshfitError(f"{flags[name]}: {model.name} has no experts. Drop the pin.")
        for name, most, noun in limits:
            if isinstance(value := getattr(pins, name), int) and value > most:
                raise MeshfitError(f"{flags[name]} exceeds the {most} {noun}. Lower it.")
        if pins.micro_batch and pins.micro_batch > job.global_batch:
            raise MeshfitError(
                f"--micro-batch {pins.micro_batch} exceeds --global-batch {job.global_batch}. "
                f"Use {ceil_div(job.global_batch, pins.dp or 1)} or less."
            )
        if (counts := pins.layers_per_stage) and (sum(counts), len(counts)) != (
            model.layers,
            pins.stages,
        ):
            raise MeshfitError(
                f"{flags['layers_per_stage']} must give {pins.stages} stages the {model.layers} "
                f"layers, not {len(counts)} stages {sum(counts)}."
            )
        if pins.offload not in (None, "none"):
            raise MeshfitError(
                f"{flags['offload']}: meshfit cannot price offloading. Drop the pin."
            )
        runner = self.runner or self.setting.engine.name
        if (
            pins.recompute == "selective"
            and not self.allows(Layout(selective=True))
            and any(f.pin == "recompute" for f in self._forbidden)
        ):
            raise MeshfitError(f"--recompute selective: {runner} cannot run that. Use full.")
        if (
            isinstance(pins.recompute, int)
            and pins.recompute
            and self.setting.engine.recomputes == "all"
            and not self.observed
        ):
            raise MeshfitError(
                f"{flags['recompute']}: {runner} recomputes all layers or none. Use full."
            )
