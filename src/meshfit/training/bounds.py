"""Lower bounds, in closed form, on the step time of every plan below a node of the search."""

from functools import cached_property

from meshfit.model.architecture import Block, Experts
from meshfit.training.assignment import even_counts
from meshfit.training.job import Load
from meshfit.training.layout import Layout
from meshfit.training.placement import stage_ranks
from meshfit.training.setting import Setting
from meshfit.training.step_time import replica_of, state_of, straggling
from meshfit.units import ceil_div

# Costs that a larger micro-batch spreads thinner, or that its size changes by chance.
_FIXED_COSTS = ("wave_share", "launch_s", "kernel_gap_s", "routing_s")
# Unlike stages differ in how much faster they are at the head than at a layer. This allows for it.
_UNLIKE_STAGES_MARGIN = 0.9


class Bounds:
    def __init__(self, setting: Setting) -> None:
        self._setting, self._whole = setting, ((0, setting.model.layers),)
        self._places: dict[tuple[int, int], dict[range, int]] = {}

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
        return self._step_s(layout, scheduled=False, sharded=False)

    def of_schedule(self, layout: Layout) -> float:
        return self._step_s(layout, scheduled=True, sharded=False)

    def of_sharding(self, layout: Layout) -> float:
        return self._step_s(layout, scheduled=True, sharded=True)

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

    def _stages(self, layout: Layout) -> dict[range, int]:
        """How many stages there are of each kind of place."""
        key = (layout.pp, layout.stage_size)
        if key not in self._places:
            places: dict[range, int] = {}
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
        job, (content,) = setting.job, setting.contents(self._whole)
        load = job.typical_load.times(job.global_batch)
        replicas = (replica_of(setting, layout, ranks) for ranks in self._stages(layout))
        batch_s = self._shared_s(layout, [sum(r.turns(content, load, False)) for r in replicas])
        return (
            batch_s * ceil_div(job.global_batch, layout.dp) / job.global_batch * straggling(setting)
        )

    def _step_s(self, layout: Layout, scheduled: bool, sharded: bool) -> float:
        setting, job, (content,) = (
            self._setting,
            self._setting.job,
            self._setting.contents(self._whole),
        )
        counts = even_counts(job, layout.dp, layout.micro_batch)
        count, lightest = sum(n for _, n in counts), job.typical_load.times(counts[-1][0])
        busy, hidden, after = [], [], []
        for ranks in self._stages(layout):
            replica = replica_of(setting, layout, ranks)
            each = [
                replica.turns(content, job.typical_load.times(rows), False) for rows, _ in counts
            ]
            if sharded:
                state = state_of(setting, layout, ranks)
                each = [state.turns(content, turns, edges=False) for turns in each]
                ends = state.ends([content], each[-1], count, edges=False)
                hidden.append(ends.before_s + ends.reduce_s)
                after.append(ends.update_s + ends.after_s)
            busy.append(sum(n * sum(turns) for (_, n), turns in zip(counts, each, strict=True)))
        stage_s = end_s = self._shared_s(layout, busy)
        if scheduled and layout.pp > 1:
            # Each stage waits for this share of the work of those before it.
            wait = self._evenness(layout, lightest) * sum(each[-1]) / busy[-1] / layout.chunks
            if layout.schedule == "zero-bubble":
                wait *= each[-1].forward / sum(each[-1]) * _UNLIKE_STAGES_MARGIN
            end_s *= layout.pp * wait / (1 - (1 - wait) ** layout.pp)
        if sharded:
            end_s = max(end_s, stage_s + min(hidden) / layout.pp) + min(after) / layout.pp
        constants = setting.constants
        host_s = 2 * count * layout.chunks * constants.turn_s + constants.step_s
        return (end_s + host_s) * straggling(setting)

    def _evenness(self, layout: Layout, load: Load) -> float:
        """A stage's first chunk may hold its cheapest layers."""
        kinds = range(len(self._setting.model.kinds))
        if layout.chunks == 1 or len(kinds) == 1:
            return 1.0
        replica = replica_of(self._setting, layout, next(iter(self._stages(layout))))
        each_s = [sum(replica.turns(((kind, 1, 0),), load, False)) for kind in kinds]
        return min(each_s) / max(each_s)
