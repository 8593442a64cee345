"""What `meshfit plan serve` shows."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rich.console import Console

from meshfit.report.hardware import show_assumptions
from meshfit.report.simulation import describe_trace, outcome_json, warnings
from meshfit.report.text import figure, say, table
from meshfit.serving.plan import Pool, ServingPlan, Setup
from meshfit.serving.price.replica import Replica, pool_replicas
from meshfit.serving.search.owned import nodes_usd_per_hour
from meshfit.serving.search.problem import Tell
from meshfit.serving.study import Offer, ServingStudy
from meshfit.units import SECONDS_PER_HOUR, plural

_THIN_HEADROOM, _SAFER_RATE = 0.1, 1.25


@contextlib.contextmanager
def progress(console: Console) -> Iterator[Tell]:
    """A bar that leaves no trace, and only on a terminal."""
    if not console.is_terminal:
        yield lambda *_: None
        return
    from rich.progress import Progress

    columns = Progress.get_default_columns()[:2]
    with Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("Reading the traffic", total=None)
        yield lambda doing, done, of: bar.update(task, description=doing, completed=done, total=of)


def study_json(study: ServingStudy) -> dict[str, Any]:
    best = study.offers[0].plan
    return {
        "model": best.service.model.name,
        "revision": best.service.model.revision,
        "engine": best.service.engine,
        "target": study.target.model_dump(),
        "assumptions": [*study.trace.notes, *best.cluster.assumptions],
        "warnings": _warnings(study),
        "plans": [offer_json(study, place) for place in range(len(study.offers))],
        "estimated_savings": [saving._asdict() for saving in study.savings],
    }


def offer_json(study: ServingStudy, place: int, brief: bool = False) -> dict[str, Any]:
    """`brief` leaves out what the plan's file already has."""
    plan, outcome, _ = offer = study.offers[place]
    pools, usd = pool_replicas(plan, study.profile), offer.usd_per_hour
    bound = sum(replica.bound_tokens_per_s for pool in pools for replica in pool)
    computed = outcome.input_tokens - outcome.cached_tokens + outcome.output_tokens
    spent = None if usd is None else 1e6 * usd * outcome.duration_s / SECONDS_PER_HOUR
    tokens = outcome.input_tokens + outcome.output_tokens
    figures = {
        "usd_per_hour": _tidy(usd),
        "whole_instances_usd_per_hour": _tidy(nodes_usd_per_hour(plan.cluster, plan.ranks)),
        "devices": plan.devices,
        **outcome_json(outcome),
        "headroom": study.headroom[place],
        "usd_per_million_tokens": spent and spent / tokens,
        "usd_per_million_output_tokens": spent and spent / outcome.output_tokens,
        "share_of_bound": computed / outcome.duration_s / bound,
    }
    if brief:
        return figures
    return figures | {
        "cluster": plan.cluster.name,
        **plan.service.model_dump(include={"weights", "kv_cache", "context"}),
        "routing": plan.routing,
        "routes": [route.model_dump(mode="json") for route in plan.routes],
        "pools": [
            _pool_json(plan, pool, each[0]) for pool, each in zip(plan.pools, pools, strict=True)
        ],
    }


def _tidy(usd: float | None) -> float | None:
    """Without the noise of a sum, by which equal prices would seem out of order."""
    return usd and round(usd, 6)


def _pool_json(plan: ServingPlan, pool: Pool, replica: Replica) -> dict[str, Any]:
    return {
        "role": pool.role,
        "device": "+".join(_device_counts(plan, [pool])),
        "replicas": len(pool.replicas),
        "pp": pool.setup.pp,
        **pool.setup.model_dump(mode="json"),
        "cache_tokens": replica.cache.tokens * pool.setup.attention_dp,
    }


def _device_counts(plan: ServingPlan, pools: list[Pool]) -> Counter[str]:
    ranks = (rank for pool in pools for each in pool.replicas for rank in each)
    return Counter(plan.cluster.slots[rank].device.id for rank in ranks)


def _warnings(study: ServingStudy) -> list[str]:
    plan, outcome, _ = study.offers[0]
    found = warnings(plan, study.trace, outcome)
    if study.overloaded:
        found.append(
            "This plan meets the target only because the trace ends: it cannot keep up with the "
            f"mean rate. Add --rate {study.trace.rate:.3g} to plan for traffic that goes on."
        )
    elif (spare := study.headroom[0]) is not None and spare < _THIN_HEADROOM and study.trace.rate:
        found.append(
            f"Plan 1 has {spare:.0%} of headroom, which other arrivals or the model's error may "
            f"use up. For a margin, plan with --rate {study.trace.rate * _SAFER_RATE:.3g}."
        )
    if study.cut_short:
        found.append(
            "Some of the less likely plans were not tried. --exhaustive tries them, and --devices "
            "or a pin narrows the search."
        )
    if (model := study.offers[0].plan.service.model).adapter:
        found.append(
            f"{model.name} is an adapter on {model.adapter.base}, and the figures are for the two "
            "merged. To serve it, merge them with `meshfit export --to hf --merge`."
        )
    return found


def show_study(console: Console, study: ServingStudy) -> None:
    plan, trace, target = study.offers[0].plan, study.trace, study.target
    service, content = plan.service, study_json(study)
    say(console, f"{service.model.source} with {service.engine}", "bold")
    say(
        console,
        f"{describe_trace(trace)}. The target at "
        f"p{target.percentile:g} is {target.ttft_ms:,g} ms to the first token and "
        f"{target.tpot_ms:,g} ms per output token. All figures are simulated.",
    )
    console.print()
    console.print(table(*plans_table(study, content["plans"]), left=3))
    console.print()
    for sentence in details(study, content["plans"][0]):
        say(console, sentence)
    for warning in content["warnings"]:
        say(console, warning, "yellow")
    show_assumptions(console, content["assumptions"])


def plans_table(
    study: ServingStudy, plans: list[dict[str, Any]]
) -> tuple[list[str], list[list[object]]]:
    """`plans` are the offers' JSON."""
    headers = ["", "devices", "replicas", "$/hour", "TTFT\nms", "TPOT\nms", "head\nroom"]
    rows = [
        row
        for number, pair in enumerate(zip(study.offers, plans, strict=True), 1)
        for row in offer_rows(number, *pair, study.target.percentile)
    ]
    return [*headers, "$/M\ntokens", "of\nbound"], rows


def offer_rows(
    label: int | str, offer: Offer, found: dict[str, Any], percentile: float
) -> Iterator[list[object]]:
    """One for each pool. The first has the plan's figures."""
    plan, headroom = offer.plan, found["headroom"]
    figures = [
        None if offer.usd_per_hour is None else f"{offer.usd_per_hour:,.2f}",
        *map(figure, offer.outcome.at_percentile_ms(percentile)),
        None if headroom is None else f"{headroom:,.0%}",
        figure(found["usd_per_million_tokens"]),
        None if found["share_of_bound"] is None else f"{found['share_of_bound']:.0%}",
    ]
    for index, pool in enumerate(plan.pools):
        devices = " + ".join(f"{n} x {name}" for name, n in _device_counts(plan, [pool]).items())
        role = "" if pool.role == "joint" else f" {pool.role}"
        cells = [devices, f"{len(pool.replicas)} x {_widths(pool.setup)}{role}"]
        yield ["", *cells, *[""] * len(figures)] if index else [label, *cells, *figures]


def _widths(setup: Setup) -> str:
    widths = {"tp": setup.tp, "pp": setup.pp, "dp": setup.attention_dp, "ep": setup.ep}
    return " ".join(f"{name}{n}" for name, n in widths.items() if n > 1 or name == "tp")


def details(study: ServingStudy, found: dict[str, Any]) -> Iterator[str]:
    """Of the cheapest plan."""
    plan = study.offers[0].plan
    service = plan.service
    routed = any(len(pool.replicas) > 1 for pool in plan.pools)
    yield (
        f"Plan 1 has weights in {service.weights}, a cache in {service.kv_cache} and a context of "
        f"{service.context:,} tokens{f', and routes by {plan.routing}' * routed}."
    )
    for number, (pool, each) in enumerate(zip(plan.pools, found["pools"], strict=True), 1):
        whose = "A replica" if len(plan.pools) == 1 else f"A replica of pool {number}"
        yield _replica(whose, pool.setup, each["cache_tokens"])
    yield from _routes(plan)
    if joules := found["joules_per_output_token"]:
        yield f"Its devices use {figure(joules)} J for each output token."
    usd, whole = found["usd_per_hour"], found["whole_instances_usd_per_hour"]
    if usd and whole > usd + 0.005:
        yield (
            f"It fills its nodes only in part, and whole they cost ${whole:,.2f} an hour. "
            "--whole-instances ranks by that."
        )
    for flag, saving_usd, devices in study.savings:
        price = f"${saving_usd:,.2f} an hour, on " if saving_usd else ""
        yield f"Estimate, not simulated: {flag} would take {price}{plural(devices, 'device')}."


def _replica(whose: str, setup: Setup, cache_tokens: int) -> str:
    parts = [
        f"{whose} runs up to {plural(setup.max_batch, 'sequence')} and {setup.batch_tokens:,} "
        f"tokens a step, and caches {cache_tokens:,} tokens at a memory share of "
        f"{setup.memory_share:g}."
    ]
    if setup.pp > 1:
        parts.append(f"Its stages have {'/'.join(map(str, setup.layers))} layers.")
    if setup.offload == "cache":
        parts.append(f"It has {setup.host_cache_gib:,g} GiB more of cache in host memory.")
    elif setup.offload != "none":
        parts.append(f"It keeps {setup.host_share:.0%} of its {setup.offload} in host memory.")
    return " ".join(parts)


def _routes(plan: ServingPlan) -> Iterator[str]:
    for route in plan.routes:
        which = "Longer prompts" if len(plan.routes) > 1 else "Requests"
        if route.input_tokens:
            which = f"Prompts of up to {route.input_tokens:,} tokens"
        shares = (f"{n} ({share:.0%})" for n, share in enumerate(route.shares, 1) if share)
        yield f"{which} go to pool {' and '.join(shares)}."
