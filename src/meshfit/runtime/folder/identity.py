"""What makes two commands the same job. The layout and the number of steps may change."""

from collections.abc import Mapping
from typing import Any

from meshfit.files import read_json
from meshfit.runtime.data.corpus import read_summary
from meshfit.runtime.huggingface.weight_files import fingerprint
from meshfit.runtime.run import Inputs, Request
from meshfit.training.job import Job
from meshfit.units import plural, some

Identity = Mapping[str, Any]


def identity(request: Request, inputs: Inputs, job: Job) -> dict[str, Any]:
    config, data = read_json(inputs.config), read_summary(inputs.corpus)
    config.pop("transformers_version", None)
    return {
        "config": config,
        "weights": fingerprint(inputs.weights),
        "data": f"{plural(data.samples, 'sample')} of {data.tokens:,} tokens ({data.digest[:16]})",
        "seq_len": job.seq_len,
        "global_batch": job.global_batch,
        "pack": request.pack,
        **request.recipe.model_dump(exclude={"decay_all", "train_new_tokens", "min_lr"}),
        "min_lr": request.recipe.min_lr or None,
        "lora": job.lora,
        "quantize": job.quantize,
        "optimizer": job.optimizer if job.forward_only else None,
    }


def differences(before: Identity, now: Identity) -> list[str]:
    return [
        _describe(key, before.get(key), now[key]) for key in _changed(before, now) if key in now
    ]


def same_state(before: Identity, now: Identity) -> bool:
    """Whether both train the same tensors, and keep the same beside them."""
    return all(before.get(key) == now.get(key) for key in ("lora", "optimizer"))


def same_order(before: Identity, now: Identity) -> bool:
    """Whether both see the same samples in the same order."""
    return all(before.get(key) == now[key] for key in ("data", "seed"))


def _changed(before: Identity, now: Identity) -> list[str]:
    # A config may hold NaN, which does not equal itself.
    return [key for key in {**now, **before} if _differ(before.get(key), now.get(key))]


def _differ(old: object, new: object) -> bool:
    return old != new and repr(old) != repr(new)


def _describe(key: str, old: Any, new: Any) -> str:
    if key == "config" and isinstance(old, dict):
        keys = _changed(old, new)
        changes = [f"{k} was {old.get(k)!r:.40}, not {new.get(k)!r:.40}" for k in keys]
        return f"in the model's config, {some(changes, '; ')}"
    if key == "weights":
        return "the first weights changed"
    name = "the data" if key == "data" else f"--{key.replace('_', '-')}"
    return f"{name} was {'unset' if old is None else old}, not {'unset' if new is None else new}"
