"""TorchTitan defines its models in code. This finds the one that has a plan's dimensions."""

from typing import NamedTuple

from meshfit.errors import MeshfitError
from meshfit.export.shell import one_line
from meshfit.model.architecture import Architecture, Attention, Experts


class Shape(NamedTuple):
    layers: int
    hidden: int
    heads: int
    parameters: int
    active_experts: int = 0
    window: int = 0

    @classmethod
    def of(cls, model: Architecture) -> "Shape":
        subs = model.sublayer_counts
        active = max((sub.active for sub in subs if isinstance(sub, Experts)), default=0)
        window = max((sub.window or 0 for sub in subs if isinstance(sub, Attention)), default=0)
        return cls(model.layers, model.hidden, model.fewest_heads, model.parameters, active, window)


class Flavor(NamedTuple):
    package: str  # In torchtitan.models.
    name: str
    context: int
    shape: Shape


FLAVORS = (
    Flavor("llama3", "1B", 131072, Shape(16, 2048, 32, 1_235_814_400)),
    Flavor("llama3", "3B", 131072, Shape(28, 3072, 24, 3_212_749_824)),
    Flavor("llama3", "8B", 131072, Shape(32, 4096, 32, 8_030_261_248)),
    Flavor("llama3", "70B", 131072, Shape(80, 8192, 64, 70_553_706_496)),
    Flavor("llama3", "405B", 131072, Shape(126, 16384, 128, 405_853_388_800)),
    Flavor("qwen3", "0.6B", 40960, Shape(28, 1024, 16, 596_049_920)),
    Flavor("qwen3", "1.7B", 40960, Shape(28, 2048, 16, 1_720_574_976)),
    Flavor("qwen3", "4B", 40960, Shape(36, 2560, 32, 4_022_468_096)),
    Flavor("qwen3", "8B", 40960, Shape(36, 4096, 32, 8_190_735_360)),
    Flavor("qwen3", "14B", 40960, Shape(40, 5120, 40, 14_768_307_200)),
    Flavor("qwen3", "32B", 40960, Shape(64, 5120, 64, 32_762_123_264)),
    Flavor("qwen3", "30B-A3B", 40960, Shape(48, 2048, 32, 30_532_122_624, 8)),
    Flavor("qwen3", "235B-A22B", 40960, Shape(94, 4096, 64, 235_093_634_560, 8)),
    Flavor("deepseek_v3", "16B", 16384, Shape(27, 2048, 16, 15_706_484_224, 6)),
    Flavor("deepseek_v3", "236B", 16384, Shape(60, 5120, 128, 235_741_434_880, 6)),
    Flavor("deepseek_v3", "671B", 16384, Shape(61, 7168, 128, 671_026_404_352, 8)),
    Flavor("gpt_oss", "20b", 131072, Shape(24, 2880, 64, 20_914_757_184, 4, 128)),
    Flavor("gpt_oss", "120b", 131072, Shape(36, 2880, 64, 116_829_156_672, 4, 128)),
)


def find_flavor(model: Architecture, seq_len: int) -> Flavor:
    shape = Shape.of(model)
    flavor = next((flavor for flavor in FLAVORS if flavor.shape == shape), None)
    if flavor is None:
        raise MeshfitError(
            f"torchtitan defines its models in code, and {one_line(model.name)} has the dimensions "
            "of none of its Llama 3, Qwen3, DeepSeek V2 and V3 or gpt-oss models. Plan again with "
            "--engine megatron, deepspeed or meshfit."
        )
    if seq_len > flavor.context:
        raise MeshfitError(
            f"torchtitan's {flavor.package} {flavor.name} takes at most {flavor.context} tokens, "
            f"not {seq_len}. Plan again with a lower --seq-len, or with --engine megatron."
        )
    return flavor
