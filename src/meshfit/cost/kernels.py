"""The time of single operators on one device."""

from dataclasses import dataclass

from meshfit.cost.profile import Profile, profile_for
from meshfit.errors import MeshfitError
from meshfit.hardware.device import Device
from meshfit.units import GB, TFLOP
from meshfit.values import Precision

VALUE_BYTES: dict[Precision, int] = {"fp32": 4, "bf16": 2, "fp16": 2}


@dataclass(frozen=True)
class Kernels:
    """The rates that one device sustains at one precision."""

    profile: Profile
    value_bytes: int
    peak_flops_per_s: float
    flops_per_s: float
    operand_bytes_per_s: float
    memory_bytes_per_s: float
    launch_s: float

    @classmethod
    def of(cls, device: Device, precision: Precision) -> "Kernels":
        profile, timing = profile_for(device), device.timing
        peak = device.peak_tflops(precision)
        if peak is None:
            raise MeshfitError(
                f"{device.id} has no {precision} rate. Choose another --precision, or give "
                f"{precision}_tflops in a cluster file."
            )
        best = peak * profile.best_matmul_share
        if precision != "fp32" and device.best_matmul_tflops and device.bf16_tflops:
            best = peak * device.best_matmul_tflops / device.bf16_tflops
        memory = operands = device.memory_gb_per_s * profile.memory_efficiency
        if timing:
            timed = timing.fp32_matmul_tflops if precision == "fp32" else timing.bf16_matmul_tflops
            best, memory, operands = timed or best, timing.memory_gb_per_s, timing.matmul_gb_per_s
        return cls(
            profile=profile,
            value_bytes=VALUE_BYTES[precision],
            peak_flops_per_s=peak * TFLOP,
            flops_per_s=min(best, peak) * profile.matmul_efficiency * TFLOP,
            operand_bytes_per_s=operands * GB,
            memory_bytes_per_s=memory * GB,
            launch_s=(timing.launch_s if timing else profile.launch_s) * profile.operator_launches,
        )

    def matmul_s(self, rows: float, inputs: float, outputs: float) -> float:
        """`rows` tokens through an `inputs` by `outputs` weight, or either of its gradients.

        Arithmetic and traffic are added: the rate of a real matmul climbs smoothly with its
        size, and has no corner where the two meet.
        """
        weight_bytes = inputs * outputs * self.value_bytes
        arithmetic_s = 2 * rows * inputs * outputs / self.flops_per_s
        row_bytes = rows * (inputs + outputs) * self.value_bytes
        return arithmetic_s + weight_bytes / self.operand_bytes_per_s + self.activation_s(row_bytes)

    def attention_s(self, flops: float) -> float:
        return flops / (self.flops_per_s * self.profile.attention_efficiency)

    def memory_s(self, moved_bytes: float) -> float:
        """A pass over training state, which is too large for any cache."""
        return moved_bytes / self.memory_bytes_per_s

    def activation_s(self, moved_bytes: float) -> float:
        return self.memory_s(moved_bytes * (1 - self.profile.cached_traffic_share))

    def host_s(self, operators: int, device_s: float) -> float:
        """What issuing `operators` adds to `device_s` of work."""
        issue_s = operators * self.launch_s
        return max(0.0, issue_s - device_s) if self.profile.host_runs_ahead else issue_s
