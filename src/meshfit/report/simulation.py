"""What `meshfit simulate` shows."""

from typing import Any

from rich.console import Console

from meshfit.report.text import figure, say, table
from meshfit.serving.legal import why_not_plan
from meshfit.serving.outcome import Outcome, latency_ms
from meshfit.serving.plan import Pool, ServingPlan, Target
from meshfit.serving.price.replica import pool_replicas
from meshfit.serving.trace import Trace
from meshfit.units import plural

LATENCIES = {"ttft_ms": "Time to first token", "tpot_ms": "Time per output token"}


def outcome_json(outcome: Outcome) -> dict[str, Any]:
    joules, tokens = outcome.joules, outcome.output_tokens
    return {
        "requests": outcome.requests,
        "completed": outcome.completed,
        "rejected": outcome.rejected,
        "output_tokens_per_s": outcome.output_tokens_per_s,
        "ttft_ms": latency_ms(outcome.ttft_s),
        "tpot_ms": latency_ms(outcome.tpot_s),
        "duration_s": outcome.duration_s,
        "cached_share": outcome.cached_tokens / max(1, outcome.input_tokens),
        "preemptions": outcome.preemptions,
        "joules_per_output_token": joules / tokens if joules and tokens else None,
    }


def simulation_json(plan: ServingPlan, trace: Trace, outcome: Outcome) -> dict[str, Any]:
    return outcome_json(outcome) | {
        "meets_target": outcome.meets(plan.target) if plan.target else None,
        "notes": [*trace.notes, *warnings(plan, trace, outcome)],
    }


def show_simulation(console: Console, plan: ServingPlan, trace: Trace, outcome: Outcome) -> None:
    service = plan.service
    pools = " and ".join(_pool(plan, pool) for pool in plan.pools)
    routed = f", routed by {plan.routing}" if any(len(p.replicas) > 1 for p in plan.pools) else ""
    say(console, f"{service.model.name} under {service.engine} on {pools}{routed}.", "bold")
    say(console, f"{describe_trace(trace)}.")
    for note in trace.notes:
        say(console, note, "dim")
    if outcome.completed:
        _show_figures(console, outcome)
        if plan.target:
            met = outcome.meets(plan.target)
            say(console, verdict(plan.target, outcome), "green" if met else "red")
    for warning in warnings(plan, trace, outcome):
        say(console, warning, "yellow")


def describe_trace(trace: Trace) -> str:
    pace = f"{figure(trace.rate)} a second" if trace.rate else "all at once"
    return f"{trace.name}: {plural(len(trace), 'request')}, {pace}"


def _pool(plan: ServingPlan, pool: Pool) -> str:
    names = dict.fromkeys(plan.cluster.slots[rank].device.id for rank in pool.replicas[0])
    replicas = plural(len(pool.replicas), f"{pool.role} replica".removeprefix("joint "))
    return f"{replicas} of {pool.setup.devices} x {'/'.join(names)}"


def _show_figures(console: Console, outcome: Outcome) -> None:
    found = outcome_json(outcome)
    rows = [(name, *map(figure, found[key].values())) for key, name in LATENCIES.items()]
    console.print()
    console.print(table(("ms", *found["ttft_ms"]), rows, left=1))
    console.print()
    joules = found["joules_per_output_token"]
    say(
        console,
        f"Completed {plural(outcome.completed, 'request')} in {figure(outcome.duration_s)} s: "
        f"{figure(outcome.output_tokens_per_s)} output tokens a second"
        + (f", at {figure(joules)} J each." if joules else "."),
    )
    _, waiting, running, cache_share = map(max, zip(*outcome.moments, strict=True))
    say(
        console,
        f"At most {running:,.0f} ran and {waiting:,.0f} waited, and the fullest cache was "
        f"{cache_share:.0%} full, with {plural(outcome.preemptions, 'pre-emption')}.",
    )
    if outcome.cached_tokens:
        say(console, f"Cached prefixes saved {found['cached_share']:.1%} of the prompts' tokens.")


def verdict(target: Target, outcome: Outcome) -> str:
    ttft_ms, tpot_ms = outcome.at_percentile_ms(target.percentile)
    parts = [
        f"{figure(found)} ms {what} ({'within' if found <= limit else 'over'} {limit:,g})"
        for found, limit, what in (
            (ttft_ms, target.ttft_ms, "to the first token"),
            (tpot_ms, target.tpot_ms, "per output token"),
        )
        if found is not None
    ]
    word = "met" if outcome.meets(target) else "missed"
    return f"The target is {word} at p{target.percentile:g}: {' and '.join(parts)}."


def warnings(plan: ServingPlan, trace: Trace, outcome: Outcome) -> list[str]:
    found = [_too_long(plan, trace, outcome.rejected)] if outcome.rejected else []
    if plan.routing in ("prefix", "two-choices") and not trace.prefixes:
        found.append(
            f"The traffic names no prefixes, so {plan.routing} routing goes by load alone."
        )
    if reason := why_not_plan(plan):
        found.append(f"The engine would not start this plan. {reason}")
    return found


def _too_long(plan: ServingPlan, trace: Trace, count: int) -> str:
    longest = max(map(sum, zip(trace.input_tokens, trace.output_tokens, strict=True)))
    held = min(replica.longest_context for pool in pool_replicas(plan) for replica in pool)
    model = plan.service.model
    if longest <= held:
        fix = f"Set the plan's service.context to {longest}, which fits."
    elif longest <= model.context:
        fix = f"These replicas hold {held:,}, so plan again with `meshfit plan serve`."
    else:
        fix = f"{model.name} itself takes {model.context:,}, so shorten them or change the model."
    return (
        f"Rejected {plural(count, 'request')} longer than the context of {plan.service.context:,} "
        f"tokens. The longest has {longest:,}. {fix}"
    )
