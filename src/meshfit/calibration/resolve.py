"""Turns a run's settings into a plan. What is blank is what that engine's users would choose."""

import itertools
import math
import re
from collections.abc import Callable
from functools import cache
from pathlib import Path

from meshfit.calibration.runs import Run, Settings
from meshfit.cost.profile import Profile
from meshfit.errors import MeshfitError
from meshfit.hardware import catalogue
from meshfit.hardware.cluster import Cluster
from meshfit.hardware.description import NodeSpec, build_cluster
from meshfit.model.architecture import Architecture
from meshfit.training.engine import Engine, Option, find_engine
from meshfit.training.job import Job, Pins, default_precision
from meshfit.training.leanest import leanest
from meshfit.training.placement import as_plan
from meshfit.training.prediction import Prediction, predict
from meshfit.training.search import fastest
from meshfit.training.setting import Setting
from meshfit.training.space import Space

# Fused attention became the usual choice in this year.
_FLASH_YEAR = 2023


class Resolver:
    def __init__(self, load_model: Callable[[str], Architecture]) -> None:
        self._load_model = cache(load_model)

    def predict(self, run: Run, profile: Profile | None = None) -> Prediction:
        """With the fastest choices that fit, or if none does, with the leanest."""
        row, beside = run.settings, run.folder / run.settings.model.replace("\\", "/")
        model = self._load_model(str(beside) if _is_file_name(beside, row.model) else row.model)
        cluster = _cluster(row)
        engine = find_engine(row.framework, row.year, sharded=(row.zero or 0) >= 2)
        precision = row.precision or default_precision(cluster, scales_loss=True)
        job = Job.parse(
            {"seq_len": row.seq_len, "global_batch": row.global_batch, "precision": precision}
        )
        setting = Setting(model, cluster, job, engine, row.year, _options(row, engine), profile)
        space = Space(setting, _pins(row, setting), observed=True)
        try:
            space.check()
        except MeshfitError as error:
            raise MeshfitError(_as_columns(str(error))) from error
        if ranked := fastest([space], 1, exhaustive=True).ranked:
            return ranked[0]
        found = leanest(space)
        assert found
        return predict(as_plan(space, found.stages), setting)


def _is_file_name(path: Path, name: str) -> bool:
    return name.lower().endswith(".json") or path.exists()


def _as_columns(message: str) -> str:
    """The planner's messages name flags."""
    return re.sub(r"--([a-z-]+)", lambda found: found[1].replace("-", "_"), message).replace(
        "pin", "cell"
    )


def _cluster(row: Settings) -> Cluster:
    device = catalogue.find_device(row.device)
    count = row.devices or (row.dp or 1) * (row.tp or 1) * (row.pp or 1) * (row.cp or 1)
    per_node = row.devices_per_node or device.per_node
    full, rest = divmod(count, per_node)
    specs = [
        NodeSpec(
            count=nodes,
            devices=(f"{size}x{device.id}",),
            network_gbps=row.node_network_gbps,
            network_kind=row.network,
        )
        for nodes, size in ((full, per_node), (1, rest))
        if nodes and size
    ]
    return build_cluster(f"{count}x{device.id}", specs)


def _options(row: Settings, engine: Engine) -> list[Option]:
    options: list[Option] = [tag for tag in row.options or () if tag != "shard-in-node"]
    options += [tag for tag in engine.options if tag != "compiled" or row.compiled is None]
    if row.compiled:
        options.append("compiled")
    if row.attention == "unfused" or (
        row.attention is None and (row.year or _FLASH_YEAR) < _FLASH_YEAR
    ):
        options.append("unfused-attention")
    return options


def _pins(row: Settings, setting: Setting) -> Pins:
    given = row.model_dump(include=set(Pins.model_fields), exclude_none=True)
    widths = {name: given.get(name, 1) for name in ("tp", "pp", "cp", "ep")}
    if row.layers_per_stage:
        widths["pp"] = row.pp or len(
            Pins.parse({"layers_per_stage": row.layers_per_stage}).layers_per_stage or ()
        )
    given |= widths
    given.setdefault(
        "dp", max(1, setting.cluster.size // (widths["tp"] * widths["pp"] * widths["cp"]))
    )
    if not setting.model.fewest_experts:
        given.pop("expert_tp", None)
    if widths["pp"] == 1:
        for name in ("virtual_stages", "schedule"):
            given.pop(name, None)
    elif row.virtual_stages:
        # Engines give the embedding and the head chunks of their own, which a plan does not.
        chunks = given["virtual_stages"] = max(
            1, min(row.virtual_stages, setting.model.layers // widths["pp"])
        )
        if row.schedule in ("1f1b", "interleaved"):
            given["schedule"] = "interleaved" if chunks > 1 else "1f1b"
    if setting.engine.name == "nanotron" and 1 < widths["pp"] <= setting.model.layers:
        given.setdefault("layers_per_stage", _cut_by_parameters(setting.model, widths["pp"]))
    if "shard-in-node" in (row.options or ()):
        copies, node = given["dp"] * widths["cp"], len(setting.cluster.groups[0].devices)
        given["shard_width"] = math.gcd(copies, max(1, node // widths["tp"]))
    return Pins.parse(given)


def _cut_by_parameters(model: Architecture, stages: int) -> list[int]:
    """A stage ends with the layer that takes it past its share, where the head counts too."""
    head = model.vocab * model.hidden
    layer = (model.parameters - head * (1 if model.tied_head else 2)) / model.layers
    share = (model.layers + head / layer) / stages
    edges = [min(int(share * i) + 1, model.layers - stages + i) for i in range(1, stages)]
    return [stop - start for start, stop in itertools.pairwise([0, *edges, model.layers])]
