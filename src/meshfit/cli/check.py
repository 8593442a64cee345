from pathlib import Path
from typing import Annotated

import typer

from meshfit.cli import options


def check(
    model: options.Model,
    nproc: options.Nproc = None,
    plan: Annotated[Path | None, typer.Option(help="Check this plan file's layout.")] = None,
    precision: Annotated[
        str | None,
        typer.Option(help="fp32; or bf16 or fp8, at their own tolerances.", show_default="fp32"),
    ] = None,
    compile: Annotated[bool | None, typer.Option(help="Compile the blocks.")] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Of the weights and the tokens.")] = 0,
    dp: options.Dp = None,
    tp: options.Tp = None,
    pp: options.Pp = None,
    cp: options.Cp = None,
    ep: options.Ep = None,
    expert_tp: options.ExpertTp = None,
    cp_kind: options.CpKind = None,
    sequence_parallel: options.SequenceParallel = None,
    lend_experts: options.LendExperts = None,
    zero: options.Zero = None,
    shard_width: options.ShardWidth = None,
    micro_batch: options.MicroBatch = None,
    recompute: options.Recompute = None,
    schedule: options.Schedule = None,
    virtual_stages: options.VirtualStages = None,
    layers_per_stage: options.LayersPerStage = None,
    offload: options.Offload = None,
    offload_activations: options.OffloadActivations = None,
    rank_tokens: options.RankTokens = None,
    even: options.Even = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
) -> None:
    """Compare a layout's gradients with one process, on a shrunken model. No pins: every axis."""
    flags = dict(locals())

    from meshfit import runtime
    from meshfit.errors import RunError
    from meshfit.report.check import check_failure, checks_json, show_checks
    from meshfit.report.run import RunDisplay
    from meshfit.report.text import make_console
    from meshfit.runtime.run import CheckRequest
    from meshfit.training.job import Pins

    flags["pins"] = Pins.from_flags(**{name: flags[name] for name in Pins.model_fields})
    request = CheckRequest.from_flags(**{n: flags.get(n) for n in CheckRequest.model_fields})
    console = make_console(stderr=as_json)
    with RunDisplay(console) as display:
        results = runtime.check(request, display)
    if results is None:
        return
    if as_json:
        options.print_json(checks_json(results))
    else:
        show_checks(console, results)
    if failure := check_failure(results):
        raise RunError(failure)
