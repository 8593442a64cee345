"""The weights that a command loads. Those that the plan's own model is not must be named."""

from pathlib import Path

from meshfit.errors import MeshfitError
from meshfit.export.serving.process import Variable
from meshfit.export.shell import operand, quote
from meshfit.files import expanded
from meshfit.model.architecture import Architecture
from meshfit.serving.formats import stored_weights
from meshfit.serving.plan import Service, ServingPlan
from meshfit.serving.support import lacks_bf16

WIDE = ("bf16", "fp16")
_MAKERS = {"int4": " (AWQ, GPTQ or compressed-tensors)", "int8": " (W8A8)"}


def own_path(model: Architecture) -> str | None:
    """Its hub id or its folder. None if it was read from a file that no weights are beside."""
    path = Path(model.name)
    if path.suffix == ".json" and path.name != "config.json":
        return None
    name = str(path.parent) if path.suffix == ".json" else model.name
    return operand(expanded(name))


def served_name(model: Architecture) -> str:
    """What clients call it. SGLang keeps a colon for adapters, and llama.cpp splits at commas."""
    name = own_path(model) or Path(model.name).stem
    return name.lstrip("-").replace(":", "_").replace(",", "_")


def checkpoint(service: Service, weights: str) -> str | Variable:
    model = service.model
    is_own = model.quantisation is None if weights in WIDE else stored_weights(model) == weights
    if is_own and (path := own_path(model)):
        return path
    kind = f"{weights} weights{_MAKERS.get(weights, '')}"
    return Variable("CHECKPOINT", f"a hub id or a folder that holds {model.source} with {kind}")


def revision(service: Service, weights: str | Variable) -> str | None:
    """Returns the plan's revision, unless `weights` is another checkpoint that the user names."""
    return None if isinstance(weights, Variable) else service.model.revision


def adapter_refusal(adapter: str, then: str) -> MeshfitError:
    """Engines go on serving the base beside an adapter, and skip the parts that they lack."""
    return MeshfitError(
        f"{adapter} is an adapter, and meshfit serves whole models. Merge it into its base with "
        f"`meshfit export {quote(operand(adapter))} --to hf --merge -o FOLDER`, then {then}."
    )


def draft(service: Service) -> str | Variable:
    assert service.speculation
    if model := service.speculation.draft:
        return own_path(model) or Variable("DRAFT", f"a hub id or a folder of {model.name}")
    return Variable("DRAFT", f"a hub id or a folder with a draft head for {service.model.name}")


def draft_method(usual: str, own_layers: str) -> Variable:
    """A plan prices EAGLE heads and a model's own prediction layers alike."""
    return Variable(
        "DRAFT_METHOD", f"{own_layers}, and DRAFT to the model, to use its own MTP layers", usual
    )


def dtype(plan: ServingPlan) -> str | None:
    """One for all the replicas, as a cache may pass between them. None is the checkpoint's own."""
    weights, slots = plan.service.weights, plan.cluster.slots
    if weights == "fp16" or any(lacks_bf16(slots[rank].device) for rank in plan.ranks):
        return "float16"
    return "bfloat16" if weights == "bf16" else None
