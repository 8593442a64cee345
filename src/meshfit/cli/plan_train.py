from pathlib import Path
from typing import Annotated

import typer

from meshfit.cli import options


def plan_train(
    model: options.Model,
    seq_len: Annotated[int, typer.Option(metavar="N", help="Tokens in a sample.")],
    global_batch: Annotated[int, typer.Option(metavar="N", help="Samples in a step.")],
    cluster: Annotated[str, typer.Option(help=options.CLUSTER_HELP)] = "local",
    nproc: options.Nproc = None,
    network_gbps: options.NetworkGbps = None,
    precision: Annotated[
        str | None, typer.Option(metavar="fp32|bf16|fp16", help="By default bf16; fp32 on a CPU.")
    ] = None,
    engine: Annotated[str, typer.Option(help="Who will run the plan.")] = "meshfit",
    top: Annotated[int, typer.Option(metavar="N", help="How many layouts to show.")] = 5,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write the best plan to this file.")
    ] = None,
    dp: options.Dp = None,
    tp: options.Tp = None,
    pp: options.Pp = None,
    cp: options.Cp = None,
    ep: options.Ep = None,
    zero: options.Zero = None,
    micro_batch: options.MicroBatch = None,
    recompute: options.Recompute = None,
    schedule: options.Schedule = None,
    offload: options.Offload = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Rank the layouts that fit, with each one's predicted time, memory and cost."""
    from meshfit.api import rank_plans
    from meshfit.report.plans import plans_json, show_plans
    from meshfit.report.text import make_console, say
    from meshfit.training.plan_file import save_plan

    ranked = rank_plans(
        model,
        cluster,
        seq_len=seq_len,
        global_batch=global_batch,
        precision=precision,
        engine=engine,
        nproc=nproc,
        network_gbps=network_gbps,
        top=top,
        dp=dp,
        tp=tp,
        pp=pp,
        cp=cp,
        ep=ep,
        zero=zero,
        micro_batch=micro_batch,
        recompute=recompute,
        schedule=schedule,
        offload=offload,
    )
    if output:
        save_plan(ranked[0], output)
    if as_json:
        options.print_json(plans_json(ranked))
        return
    console = make_console()
    show_plans(console, ranked)
    if output:
        say(console, f"The best plan is in {output}")
