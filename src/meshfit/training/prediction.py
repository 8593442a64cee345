"""Everything that meshfit predicts of a plan."""

from dataclasses import dataclass
from typing import Any

from meshfit.cost.kernels import VALUE_BYTES, Kernels
from meshfit.cost.profile import profile_for
from meshfit.training.memory import RankMemory, StageMemory
from meshfit.training.plan import Plan
from meshfit.training.step_time import StagePricer, step_times
from meshfit.training.unit_time import Times, useful_flops
from meshfit.training.work import unit_works
from meshfit.units import GIB, SECONDS_PER_HOUR


@dataclass(frozen=True)
class Prediction:
    plan: Plan
    times: Times
    stage_memory: tuple[RankMemory, ...]

    @property
    def step_s(self) -> float:
        return sum(self.times)

    @property
    def step_s_range(self) -> tuple[float, float]:
        factor = 1 + max(profile_for(d).step_error for d in self.plan.cluster.device_types)
        return self.step_s / factor, self.step_s * factor

    @property
    def fullest(self) -> RankMemory:
        return max(self.stage_memory, key=lambda rank: rank.memory.total_gib)

    @property
    def peak_memory_gib(self) -> float:
        return self.fullest.memory.total_gib

    @property
    def tokens_per_s(self) -> float:
        job = self.plan.job
        return job.global_batch * job.typical_sample.tokens / self.step_s

    @property
    def mfu(self) -> float:
        """The model's own arithmetic, as a share of what the devices' peaks allow in a step."""
        plan, sample = self.plan, self.plan.job.typical_sample
        *body, head = unit_works(plan.model, 1, VALUE_BYTES[plan.job.precision], False)
        flops = sum(useful_flops(work, sample, sample.tokens) for work in body)
        flops += useful_flops(head, sample, sample.labelled)
        peaks = {
            device.id: Kernels.of(device, plan.job.precision).peak_flops_per_s
            for device in plan.cluster.device_types
        }
        ranks = (rank for stage in plan.stages for rank in stage.ranks)
        peak = sum(peaks[plan.cluster.slots[rank].device.id] for rank in ranks)
        return flops * plan.job.global_batch / (peak * self.step_s)

    @property
    def usd_per_billion_tokens(self) -> float | None:
        price = self.plan.cluster.usd_per_hour
        return None if price is None else price / SECONDS_PER_HOUR / self.tokens_per_s * 1e9

    @property
    def limit(self) -> str:
        """One sentence on what keeps the plan from being faster."""
        shares = {cause: s / self.step_s for cause, s in self.times._asdict().items()}
        arithmetic = shares.pop("arithmetic")
        cause = max(shares, key=lambda name: shares[name])
        loss = f"{self._describe(cause)} ({shares[cause]:.0%})"
        if arithmetic >= shares[cause]:
            return (
                f"The limit is arithmetic, with matmuls and attention taking {arithmetic:.0%} of "
                f"the step, followed by {loss}."
            )
        return f"The limit is {loss}, with matmuls and attention taking only {arithmetic:.0%}."

    def _describe(self, cause: str) -> str:
        pricer = StagePricer(self.plan, 0)
        return {
            "memory": "the memory traffic of element-wise operators",
            "launch": "the host's time to launch small operators",
            "recompute": "recomputing layers to save memory",
            "tensor": f"tensor-parallel transfers over {pricer.tensor_ring.link}",
            "data": f"exchanging gradients and weights over {pricer.data_ring.link}",
            "pipeline": "the pipeline's stages waiting for each other",
            "update": "the optimizer's update",
        }[cause]

    def as_json(self) -> dict[str, Any]:
        plan = self.plan
        return {
            "step_s": self.step_s,
            "step_s_range": list(self.step_s_range),
            "step_s_by_cause": self.times._asdict(),
            "tokens_per_s": self.tokens_per_s,
            "mfu": self.mfu,
            "peak_memory_gib": self.peak_memory_gib,
            "memory_gib": {
                kind: size / GIB for kind, size in self.fullest.memory._asdict().items()
            },
            "usd_per_hour": plan.cluster.usd_per_hour,
            "usd_per_billion_tokens": self.usd_per_billion_tokens,
            "limit": self.limit,
        }


def predict(plan: Plan) -> Prediction:
    memory = tuple(
        StageMemory(plan, i).tightest(s.recomputed_layers) for i, s in enumerate(plan.stages)
    )
    return Prediction(plan, step_times(plan), memory)
