"""What `meshfit model` shows."""

from collections.abc import Iterable
from typing import Any

from rich.console import Console

from meshfit.model.architecture import (
    NO_CONTEXT_LIMIT,
    Architecture,
    Attention,
    Experts,
    FeedForward,
    LatentAttention,
    Recurrent,
    Sublayer,
)
from meshfit.report.text import count, figure, say, table
from meshfit.units import GIB

_TRAINING_BYTES = 16  # fp32 weights, gradients and two moments.


def model_json(model: Architecture) -> dict[str, Any]:
    return {
        "name": model.name,
        "revision": model.revision,
        "base_model": model.adapter.base if model.adapter else None,
        "parameters": model.parameters,
        "active_parameters": model.active_parameters,
        "kv_bytes_per_token": model.kv_bytes(1),
        "kv_bytes_at_32k": model.kv_bytes(32768),
        "layers": model.layers,
        "hidden_size": model.hidden,
        "vocab_size": model.vocab,
        "context": None if model.context == NO_CONTEXT_LIMIT else model.context,
        "tied_head": model.tied_head,
        "quantisation": model.quantisation.model_dump() if model.quantisation else None,
    }


def show_model(console: Console, model: Architecture) -> None:
    rows = [
        ("Parameters", f"{model.parameters:,} ({count(model.parameters)})"),
        ("Active for a token", f"{model.active_parameters:,} ({count(model.active_parameters)})"),
        ("Hidden size", f"{model.hidden:,}"),
        ("Vocabulary", f"{model.vocab:,}{', tied to the head' if model.tied_head else ''}"),
        (
            "Context",
            "no limit" if model.context == NO_CONTEXT_LIMIT else f"{model.context:,} tokens",
        ),
        *((f"{n} layers of", _describe(sub)) for sub, n in model.sublayer_counts.items()),
        ("Weights in bf16", f"{figure(2 * model.parameters / GIB)} GiB"),
        ("Training state", f"{figure(_TRAINING_BYTES * model.parameters / GIB)} GiB or more"),
        ("KV cache in bf16", f"{model.kv_bytes(1):,} bytes a token"),
    ]
    if stored := model.quantisation:
        bits = f", {stored.bits} bits" if stored.bits else ""
        rows.append(("Quantised with", f"{stored.method}{bits}; the sizes above are unquantised"))
    if model.adapter:
        rows.insert(0, ("An adapter on", f"{model.adapter.base}; the sizes are that model's"))
    if model.revision:
        rows.insert(0, ("Revision", model.revision))
    say(console, model.name, "bold")
    facts = table(["", ""], rows, left=2)
    facts.show_header = False
    console.print(facts)


def show_models(console: Console, models: Iterable[Architecture]) -> None:
    rows = ((m.name, count(m.parameters), count(m.active_parameters)) for m in models)
    console.print(table(["model", "parameters", "active"], rows, left=1))


def _describe(sub: Sublayer) -> str:
    match sub:
        case Attention():
            window = f", window {sub.window:,}" if sub.window else ""
            heads = f"{sub.heads} heads of {sub.head_dim}, {sub.kv_heads} for keys"
            return f"{'gated ' if sub.gated else ''}attention: {heads}{window}"
        case LatentAttention():
            sparse = f", top {sub.attended:,} keys" if sub.attended else ""
            cached = f"{sub.cached_values(1):,} values cached"
            return f"latent attention: {sub.heads} heads of {sub.qk_dim}, {cached}{sparse}"
        case Recurrent():
            return f"recurrent mixer: {sub.inner:,} channels, each with a state of {sub.state:,}"
        case FeedForward():
            beside = "" if sub.norms else ", in parallel"
            return f"{'gated ' if sub.gated else ''}feed-forward, {sub.width:,} wide{beside}"
        case Experts():
            latent = f", on a latent of {sub.latent:,}" if sub.latent else ""
            return f"experts: {sub.active} of {sub.count}, each {sub.width:,} wide{latent}"
