"""The state store: the flat states of the units that this rank runs."""

from collections import defaultdict

from torch import Tensor, nn

from meshfit.runtime.cut import Cut
from meshfit.runtime.flat_state import FlatState, Place
from meshfit.runtime.parallel.mesh import Mesh
from meshfit.runtime.parallel.tied import sum_tied
from meshfit.runtime.rank_model import RankModel
from meshfit.training.plan import EMBEDDING, Plan


class StateStore:
    """Gives the model's parameters their memory, as views of the flat weights.

    A unit's experts have a state of their own, since other ranks share them. So does a tied
    weight on two stages, which add its gradients up.
    """

    def __init__(self, model: RankModel, plan: Plan, mesh: Mesh) -> None:
        self._mesh, self._dtype, self.architecture = mesh, model.dtype, plan.model
        self._plan = plan
        self.units: dict[int, list[FlatState]] = {}
        self.parameters: dict[int, list[nn.Parameter]] = {}
        self._homes: dict[Tensor, tuple[FlatState, Place]] = {}
        self._tied: FlatState | None = None
        tied = model.whole.tied_name if len(plan.stages) > 1 else None
        for unit in plan.units(mesh.stage):
            kinds: dict[str, dict[str, Cut]] = defaultdict(dict)
            for name in model.whole.names[unit] + ([tied] if tied and unit == plan.head else []):
                kind = "tied" if name == tied else "expert" if name in model.routed else "dense"
                kinds[kind][name] = model.cuts[name]
            self.units[unit], self.parameters[unit] = [], []
            for kind, cuts in kinds.items():
                model.whole.bind(self._add(unit, kind, cuts))
        self.states = [state for states in self.units.values() for state in states]
        # Tensors of the model's file that are not trained, such as a router's balancing bias.
        self.constants = model.whole.constants(list(self.units))

    def _add(self, unit: int, kind: str, cuts: dict[str, Cut]) -> dict[str, nn.Parameter]:
        mesh, borrowed = self._mesh, kind == "tied" and unit != EMBEDDING
        replicas = mesh.expert_replicas if kind == "expert" else mesh.dense_replicas
        state = FlatState(cuts, mesh.stage.sharding, replicas, self._dtype, mesh.device, borrowed)
        # `.data` has a version counter of its own. Otherwise autograd would take gathering the
        # same weights again for a change to them.
        bound = {p.name: nn.Parameter(p.view(state.weights).data) for p in state.places}
        state.release()
        self.units[unit].append(state)
        self.parameters[unit] += bound.values()
        self._homes |= {bound[place.name]: (state, place) for place in state.places}
        if kind == "tied":
            self._tied = state
        return bound

    def read_by(self, unit: int) -> list[FlatState]:
        shared = unit == self._plan.head and self._plan.shares_embedding
        return self.units[unit] + (self.units[EMBEDDING] if shared else [])

    def gradient_of(self, parameter: Tensor) -> Tensor:
        state, place = self._homes[parameter]
        return place.view(state.whole_gradient())

    def finish_gradients(self) -> None:
        """Waits for the last sums, and adds up those of a tied weight's two ends."""
        for state in self.states:
            state.wait_for_copies()
        if self._tied:
            sum_tied(self._plan, self._mesh, self._tied)

    def make_moments(self) -> None:
        for state in self.states:
            state.make_moments()

    def master_changed(self) -> None:
        for state in self.states:
            state.master_changed()
