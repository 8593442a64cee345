"""Puts a serving study's figures, sentences, tables and pictures on one page."""

from statistics import fmean

from meshfit.report.html.page import Headline, Table, render
from meshfit.report.html.serving import deployment, load
from meshfit.report.html.serving.cost import cost_pictures
from meshfit.report.html.serving.latency import measures
from meshfit.report.html.serving.queue import queue_pictures
from meshfit.report.simulation import simulation_json
from meshfit.report.text import count, figure
from meshfit.serving.price.replica import pool_replicas
from meshfit.serving.study import ServingStudy
from meshfit.serving.trace import Trace
from meshfit.units import plural


def serving_html(study: ServingStudy) -> str:
    plan, outcome = study.offers[0]
    replicas = [pool[0] for pool in pool_replicas(plan, study.profile)]
    labels = [str(number + 1) for number in range(len(study.offers) + len(study.missed))]
    loads = load.loads(study)
    return render(
        "serving.html",
        plan=plan,
        target=study.target,
        traffic=_traffic(study.trace),
        headlines=_headlines(study),
        notes=simulation_json(plan, study.trace, outcome)["notes"],
        pools=deployment.pools_table(plan, replicas),
        routes=deployment.routes_table(plan),
        memory=deployment.memory_view(plan, replicas),
        cost=cost_pictures(study, labels),
        alternatives=_alternatives(study, labels),
        load=loads and load.load_pictures(study, loads),
        load_table=load.load_table(study, loads),
        queue=queue_pictures(outcome),
        preemptions=plural(outcome.preemptions, "pre-emption"),
    )


def _traffic(trace: Trace) -> str:
    pace = f"{figure(trace.rate)} a second" if trace.rate else "all at once"
    return (
        f"{trace.name}: {plural(len(trace), 'request')}, {pace}, with a mean of "
        f"{fmean(trace.input_tokens):,.0f} tokens in and {fmean(trace.output_tokens):,.0f} out"
    )


def _headlines(study: ServingStudy) -> list[Headline]:
    (plan, outcome), percent = study.offers[0], study.target.percentile
    usd, devices = plan.usd_per_hour, plural(plan.devices, "device")
    cost = Headline("Devices", f"{plan.devices:,}", note="the cluster has no price")
    if usd is not None:
        cost = Headline("Cost", f"${usd:,.2f}", "an hour", f"for {devices}")
    latencies = [
        Headline(each.title, figure(ms), "ms", f"at p{percent:g}, of {each.target_ms:,g} allowed")
        for each, ms in zip(measures(study.target), outcome.at_percentile_ms(percent), strict=True)
    ]
    output = Headline("Output", count(outcome.output_tokens_per_s), "tokens/s", "on this traffic")
    return [cost, *latencies, output]


def _alternatives(study: ServingStudy, labels: list[str]) -> Table:
    percent = study.target.percentile
    rows = [
        [
            label,
            plan.devices,
            figure(plan.usd_per_hour),
            *map(figure, outcome.at_percentile_ms(percent)),
            "met" if outcome.meets(study.target) else "missed",
        ]
        for label, (plan, outcome) in zip(labels, [*study.offers, *study.missed], strict=True)
    ]
    return Table(["", "devices", "$\n/hour", "TTFT\nms", "TPOT\nms", "target"], rows, chosen=0)
