"""Lower bounds, in closed form, on the step time of every plan below a node of the search."""

from collections.abc import Sequence
from functools import cached_property

from meshfit.model.architecture import Block, Experts
from meshfit.training.assignment import even_counts
from meshfit.training.layout import Layout
from meshfit.training.setting import Setting
from meshfit.training.sketch import stage_ranks
from meshfit.training.stage_time import replica_of
from meshfit.training.step_time import straggling
from meshfit.units import ceil_div

# Costs that a larger micro-batch spreads thinner, or that its size changes by chance.
_FIXED_COSTS = ("wave_share", "launch_s", "kernel_gap_s", "routing_s")
# Unlike stages differ in how much faster they are at the head than at a layer. This allows for it.
_UNLIKE_STAGES_MARGIN = 0.9


class Bounds:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._whole = setting, ((0, setting.model.layers),)
        self._places: dict[tuple[int, int], dict[Sequence[int], int]] = {}

    def of_widths(self, layout: Layout) -> float:
        """Before the experts' widths are chosen: their arithmetic alone, at the best rate."""
        setting = self._setting
        rate = max(
            k.fp8_flops_per_s or k.flops_per_s
            for k in (setting.kernels(d.id) for d in setting.cluster.device_types)
        )
        job = setting.job
        experts_s = (
            job.global_batch
            * job.typical_load.tokens
            * self._expert_flops
            / rate
            / setting.cluster.size
        )
        return self._per_row_s(self._without_experts, layout) + experts_s

    def of_experts(self, layout: Layout) -> float:
        """Before the micro-batch is chosen."""
        return self._per_row_s(self._ideal, layout)

    def of_micro_batch(self, layout: Layout) -> float:
        """Before the sharding and the schedule are chosen."""
        return self._rows_s(
            self._setting, layout, even_counts(self._setting.job, layout.dp, layout.micro_batch)
        )

    @cached_property
    def _ideal(self) -> Setting:
        profile = self._setting.profile
        shared = profile.shared | dict.fromkeys(_FIXED_COSTS, 0.0)
        return self._setting.changed(own_profile=profile.model_copy(update={"shared": shared}))

    @cached_property
    def _without_experts(self) -> Setting:
        model = self._setting.model
        if not model.fewest_experts:
            return self._ideal
        kinds = tuple(
            Block.model_construct(
                sublayers=tuple(s for s in block.sublayers if not isinstance(s, Experts))
            )
            for block in model.kinds
        )
        return self._ideal.changed(model=model.model_copy(update={"kinds": kinds}))

    @cached_property
    def _expert_flops(self) -> float:
        model = self._setting.model
        subs = model.sublayer_counts.items()
        return sum(
            6 * n * s.active * (2 + s.gated) * s.width * (s.latent or model.hidden)
            for s, n in subs
            if isinstance(s, Experts)
        )

    def _stages(self, layout: Layout) -> dict[Sequence[int], int]:
        """How many stages there are of each kind of place."""
        key = (layout.pp, layout.stage_size)
        if key not in self._places:
            places: dict[Sequence[int], int] = {}
            for ranks in map(self._setting.topology.first_like, stage_ranks(layout)):
                places[ranks] = places.get(ranks, 0) + 1
            self._places[key] = places
        return self._places[key]

    def _shared_s(self, layout: Layout, alone_s: list[float]) -> float:
        """If each kind of stage would take `alone_s` for the whole model."""
        stages = self._stages(layout).values()
        shared_s = 1 / sum(count / each_s for count, each_s in zip(stages, alone_s, strict=True))
        alike = max(alone_s) <= min(alone_s) * (1 + 1e-9)
        return (
            shared_s if alike else max(min(alone_s) / layout.pp, shared_s * _UNLIKE_STAGES_MARGIN)
        )

    def _per_row_s(self, setting: Setting, layout: Layout) -> float:
        """A row is cheapest in the largest micro-batch that there could be."""
        batch = setting.job.global_batch
        return self._rows_s(setting, layout, [(batch, ceil_div(batch, layout.dp) / batch)])

    def _rows_s(
        self, setting: Setting, layout: Layout, counts: Sequence[tuple[int, float]]
    ) -> float:
        """Micro-batches of so many rows, so many times each, through stages that never wait."""
        (content,), load = setting.contents(self._whole), setting.job.typical_load
        alone_s = [
            sum(n * sum(replica.turns(content, load.times(rows), False)) for rows, n in counts)
            for replica in (replica_of(setting, layout, ranks) for ranks in self._stages(layout))
        ]
        return self._shared_s(layout, alone_s) * straggling(setting)
