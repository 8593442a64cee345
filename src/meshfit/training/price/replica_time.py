"""One replica's time in a unit: computing, and its ranks' transfers that computing cannot hide."""

from collections.abc import Sequence
from typing import NamedTuple

from meshfit.training.job import Load
from meshfit.training.layout import Split
from meshfit.training.price.setting import Content, Setting
from meshfit.training.price.unit_time import Pass, imbalance, price_unit
from meshfit.training.price.work import Heads, Work


class Times(NamedTuple):
    """Seconds by cause."""

    arithmetic: float = 0.0  # Matmuls and attention.
    memory: float = 0.0  # Element-wise operators, and adding up gradients.
    launch: float = 0.0  # The device waiting for its host.
    recompute: float = 0.0
    tensor: float = 0.0  # Transfers that compute does not hide, by the axis that causes them.
    context: float = 0.0
    expert: float = 0.0
    data: float = 0.0
    pipeline: float = 0.0  # Waiting for another stage.
    update: float = 0.0
    stragglers: float = 0.0  # Waiting for the slowest of many devices.

    def plus(self, other: "Times", times: float = 1.0) -> "Times":
        return Times._make(mine + times * theirs for mine, theirs in zip(self, other, strict=True))


class Turns(NamedTuple):
    """The seconds of each kind of turn."""

    forward: float = 0.0
    backward: float = 0.0
    weights: float = 0.0


class _Priced(NamedTuple):
    causes: Times
    turns: Turns
    selective_s: float


def overlapped_s(compute_s: float, wire_s: float, share: float) -> float:
    """What a transfer in the background adds to `compute_s`."""
    return wire_s - share * min(compute_s, wire_s)


class Replica:
    """The slowest replica among `ranks`, which have `devices`."""

    def __init__(
        self, setting: Setting, split: Split, ranks: Sequence[int], devices: tuple[str, ...] | None
    ) -> None:
        self._setting, self._split = setting, split
        self._devices = devices or [device.id for device in setting.topology.devices(ranks)]
        self.works = setting.works(split)
        self.tensor = setting.axis(ranks, 1, split.tp)
        self.context = setting.axis(ranks, split.tp, split.cp)
        self.expert_tensor = setting.axis(ranks, 1, split.expert_tp)
        self.expert = setting.axis(ranks, split.expert_tp, split.ep)
        self._expert_nodes = max(
            (
                leg.parts
                for route in setting.topology.routes(ranks, split.expert_tp, split.ep)
                for leg in route
                if leg.level in ("rdma", "tcp")
            ),
            default=1,
        )
        self._priced: dict[tuple[int, Load], _Priced] = {}

    def turns(self, content: Content, load: Load, selective: bool) -> Turns:
        forward_s = backward_s = weights_s = 0.0
        for kind, count, redone in content:
            _, (there_s, back_s, later_s), selective_s = self._unit(kind, load)
            forward_s += count * there_s
            backward_s += count * back_s + redone * there_s
            backward_s += selective * (count - redone) * selective_s
            weights_s += count * later_s
        return Turns(forward_s, backward_s, weights_s)

    def causes(self, content: Content, load: Load, selective: bool) -> Times:
        times = Times()
        for kind, count, _ in content:
            times = times.plus(self._unit(kind, load).causes, count)
        return times._replace(
            recompute=max(0.0, sum(self.turns(content, load, selective)) - sum(times))
        )

    def _unit(self, kind: int, load: Load) -> _Priced:
        priced = self._priced.get((kind, load))
        if priced is None:
            each = (self._price(device, kind, load) for device in self._devices)
            priced = self._priced[kind, load] = max(each, key=lambda found: sum(found.turns))
        return priced

    def _price(self, device: str, kind: int, load: Load) -> _Priced:
        setting, work = self._setting, self.works[kind]
        unit = setting.kept(price_unit, device, self._split, kind, load)
        tokens, passes = load.tokens / self._split.cp, (unit.forward, unit.backward)
        tensor = self._tensor_s(work, tokens, *passes)
        context = self._context_s(work.attentions, tokens, *passes)
        expert_s = sum(self._expert_s(*each, tokens) for each in work.routed) if tokens else 0.0
        # Fused dispatch streams tokens in pieces, so that experts start on the first ones.
        hidden = setting.constants.expert_overlap_share * ("fused-dispatch" in setting.options)
        expert_s = overlapped_s(unit.forward.matmul + unit.forward.launch, expert_s, hidden)
        causes = Times(
            arithmetic=sum(each.matmul + each.attention for each in passes),
            memory=unit.forward.memory + unit.backward.memory,
            launch=unit.forward.launch + unit.backward.launch,
            tensor=sum(tensor),
            context=sum(context),
            expert=2 * expert_s,
        )
        forward_s = sum(unit.forward) + tensor[0] + context[0] + expert_s
        turns = Turns(forward_s, sum(causes) - forward_s - unit.deferrable_s, unit.deferrable_s)
        # Recomputing operators repeats the gathers before them, and attention's own transfers.
        gathers = setting.engine.selective == "operators" and self._split.sequence_parallel
        again_s = gathers * tensor[0] / 2 + context[0] if unit.selective_s else 0.0
        return _Priced(causes, turns, unit.selective_s + again_s)

    def _tensor_s(
        self, work: Work, tokens: float, forward: Pass, backward: Pass
    ) -> tuple[float, float]:
        setting, by_token = self._setting, self._split.sequence_parallel
        if self._split.tp == 1 or not tokens:
            return 0.0, 0.0
        size = tokens * setting.model.hidden * setting.value_bytes
        each_s = self.tensor.gather_s(size) if by_token else self.tensor.all_reduce_s(size) / 2
        wire_s, mode = work.exchanges * each_s, setting.engine.overlaps_tensor
        if "async-tp" in setting.options:
            mode = "all"
        share = setting.constants.tensor_overlap_share
        return (
            overlapped_s(
                forward.matmul + forward.launch, wire_s, share * (mode == "all" and by_token)
            ),
            overlapped_s(backward.matmul + backward.launch, wire_s, share * (mode != "none")),
        )

    def _context_s(
        self, attentions: Sequence[Heads], tokens: float, forward: Pass, backward: Pass
    ) -> tuple[float, float]:
        cp, size = self._split.cp, tokens * self._setting.value_bytes
        if cp == 1 or not attentions or not tokens:
            return 0.0, 0.0
        queries = size * sum(a.heads * (a.qk_dim + a.v_dim) for a in attentions)
        if self._split.cp_kind == "all-to-all":  # With too few key heads, they are repeated.
            keys = size * sum(max(a.kv_heads, cp) * (a.qk_dim + a.v_dim) for a in attentions)
            wire_s = 2 * (
                self.context.all_to_all_s(queries / 2) + self.context.all_to_all_s(keys / 2)
            )
            return wire_s, wire_s
        keys = size * sum(a.kv_heads * (a.qk_dim + a.v_dim) for a in attentions)
        wire_s, share = (cp - 1) * self.context.send_s(keys), self._setting.constants.overlap_share
        # On the way back, the keys' gradients travel with them.
        return (
            overlapped_s(forward.attention + forward.launch, wire_s, share),
            overlapped_s(backward.attention + backward.launch, 2 * wire_s, share),
        )

    def _expert_s(self, active: int, width: int, tokens: float) -> float:
        """Tokens go to their experts and come home, once in each direction."""
        setting, split = self._setting, self._split
        size = tokens / split.tp * width * setting.value_bytes
        size *= imbalance(setting, split)
        copies: float = active
        if "fused-dispatch" in setting.options:  # One copy for each node, or each rank, it visits.
            stops = self._expert_nodes if self._expert_nodes > 1 else split.ep
            copies = stops * (1 - (1 - 1 / stops) ** active)
            if setting.job.precision == "fp8":  # They go out in fp8, and come home in bf16.
                copies *= 3 / 4
        gathered_s = self.expert_tensor.gather_s(size * active * split.expert_tp)
        return 2 * (self.expert.all_to_all_s(size * copies) + gathered_s)
