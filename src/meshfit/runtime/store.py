"""The state store: each unit's weights, gradients and moments, as flat buffers cut into slices.

A ZeRO level is a policy over them. It says which buffers a replica keeps whole, and of which it
keeps only its own slice:

    level   weights   gradients   master weights and moments
      0      whole      whole       whole
      1      whole      whole       slice
      2      whole      slice       slice
      3      slice      slice       slice
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from meshfit.runtime.model import UnitModel
from meshfit.runtime.parallel.data import Replicas, Wait, nothing_to_wait_for
from meshfit.training.plan import Plan
from meshfit.units import ceil_div
from meshfit.values import Precision

# Tensors and slices start at multiples of this many values, as vector kernels like them to.
ALIGNMENT = 256
DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


class Place(NamedTuple):
    """Where one parameter lies in its unit's flat buffers."""

    name: str
    shape: torch.Size
    start: int

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def view(self, whole: Tensor) -> Tensor:
        return whole[self.start : self.stop].view(self.shape)


class Part(NamedTuple):
    """A run of a parameter's flattened values, from `offset` on, inside a slice."""

    place: Place
    offset: int
    values: Tensor


class UnitState:
    """The gaps between parameters hold zeros, and their updates are zero."""

    def __init__(
        self,
        shapes: dict[str, torch.Size],
        level: int,
        shares: Sequence[float],
        replicas: Replicas,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.level, self.replicas = level, replicas
        self.places, self.edges = _lay_out(shapes, shares)
        self.size = self.edges[-1]
        # The slice that this replica reduces and saves, and what it updates.
        self.own = slice(*self.edges[replicas.index : replicas.index + 2])
        self.held = self.own if level else slice(0, self.size)

        def held_zeros() -> Tensor:
            return torch.zeros(self.held.stop - self.held.start, device=device)

        self.weights = _whole(self.size, dtype, device, resident=level < 3)
        self._gradients = _whole(self.size, torch.float32, device, resident=level < 2)
        self._has_master = dtype != torch.float32 or level == 3
        self.master = held_zeros() if self._has_master else self.weights[self.held]
        self.gradient = held_zeros() if level >= 2 else self._gradients[self.held]
        self.exp_avg, self.exp_avg_sq = held_zeros(), held_zeros()
        self._current = False
        self._wait_for_weights: Wait = nothing_to_wait_for

    def parts(self, held: Tensor, within: slice | None = None) -> Iterator[Part]:
        """The parameters' runs in `held`, which is shaped like `master`, or in a slice of it."""
        within = within or self.held
        for place in self.places:
            start, stop = max(place.start, within.start), min(place.stop, within.stop)
            if start < stop:
                values = held[start - self.held.start : stop - self.held.start]
                yield Part(place, start - place.start, values)

    def master_changed(self) -> None:
        self._current = False
        if not self.level:  # There is nothing to fetch, so no table gathers.
            self.gather()

    def gather(self) -> None:
        if self._current:
            return
        _allocate(self.weights)
        if self._has_master:
            self.weights[self.held].copy_(self.master)
        if self.level:
            self._wait_for_weights = self.replicas.gather(self.weights, self.edges)
        self._current = True

    def wait_for_weights(self) -> None:
        if not self._current:
            raise RuntimeError(f"the schedule uses {self.places[0].name} without gathering it")
        self._wait_for_weights()
        self._wait_for_weights = nothing_to_wait_for

    def release(self) -> None:
        self.wait_for_weights()
        _free(self.weights)
        self._current = False

    def whole_gradient(self) -> Tensor:
        """The buffer that this replica's backward passes add to."""
        if _allocate(self._gradients):
            self._gradients.zero_()
        return self._gradients

    def reduce(self) -> Wait:
        whole = self.whole_gradient()
        if not self.level:
            return self.replicas.all_reduce(whole)
        wait_for_sum = self.replicas.reduce_scatter(whole, self.edges)

        def wait() -> None:
            wait_for_sum()
            if self.level >= 2:
                self.gradient.add_(whole[self.own])
                _free(whole)

        return wait

    def clear_gradient(self) -> None:
        (self.gradient if self.level >= 2 else self._gradients).zero_()

    def whole_master(self, dtype: torch.dtype) -> Tensor:
        """The whole unit's master weights. Every replica must ask at once."""
        whole = torch.empty(self.size, dtype=dtype, device=self.master.device)
        whole[self.held] = self.master
        if self.level:
            self.replicas.gather(whole, self.edges)()
        return whole


class StateStore:
    """Gives the model's parameters their memory, as views of the units' flat weights."""

    def __init__(self, model: UnitModel, plan: Plan, device: torch.device) -> None:
        (stage,), dtype = plan.stages, DTYPES[plan.job.precision]
        self.replicas = Replicas.of_world(device)
        self.units: list[UnitState] = []
        self.parameters: list[list[nn.Parameter]] = []
        self._homes: dict[nn.Parameter, tuple[UnitState, Place]] = {}
        for named in model.named_parameters():
            shapes = {name: parameter.shape for name, parameter in named.items()}
            unit = UnitState(
                shapes, stage.sharding, stage.state_fractions, self.replicas, dtype, device
            )
            _allocate(unit.weights)
            # `.data` has a version counter of its own. Otherwise autograd would take gathering
            # the same weights again for a change to them.
            bound = {p.name: nn.Parameter(p.view(unit.weights).data) for p in unit.places}
            model.bind(bound)
            if unit.level == 3:
                _free(unit.weights)
            self.units.append(unit)
            self.parameters.append(list(bound.values()))
            self._homes |= {bound[place.name]: (unit, place) for place in unit.places}

    def gradient_of(self, parameter: nn.Parameter) -> Tensor:
        unit, place = self._homes[parameter]
        return place.view(unit.whole_gradient())

    def accumulate(self, parameter: nn.Parameter, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        total = self.gradient_of(parameter)
        if gradient.is_sparse:  # Uncoalesced, so repeated tokens are summed here, in fp32.
            total.index_add_(0, gradient._indices()[0], gradient._values().float())
        else:
            total.add_(gradient)


def _lay_out(
    shapes: dict[str, torch.Size], shares: Sequence[float]
) -> tuple[list[Place], list[int]]:
    """Each parameter's place, and the slices' edges. Equal shares give equal slices."""
    places, end = [], 0
    for name, shape in shapes.items():
        places.append(Place(name, shape, end))
        end = ceil_div(places[-1].stop, ALIGNMENT) * ALIGNMENT
    rows = ceil_div(end, ALIGNMENT * len(shares)) * len(shares)
    cuts = itertools.accumulate(shares, initial=0.0)
    return places, [round(rows * cut) * ALIGNMENT for cut in cuts]


def _whole(size: int, dtype: torch.dtype, device: torch.device, resident: bool) -> Tensor:
    whole = torch.empty(size, dtype=dtype, device=device)
    if resident:
        return whole.zero_()
    _free(whole)
    return whole


def _allocate(whole: Tensor) -> bool:
    """Gives a freed buffer memory again, and with it all its views. False if it had some."""
    storage = whole.untyped_storage()
    if was_free := storage.nbytes() == 0:
        storage.resize_(whole.nbytes)
    return was_free


def _free(whole: Tensor) -> None:
    whole.untyped_storage().resize_(0)
