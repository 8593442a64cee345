from pathlib import Path
from typing import Annotated, Any

import typer

from meshfit.cli import options
from meshfit.cli.data_flags import takes_data_flags
from meshfit.cli.method_flags import takes_method_flags
from meshfit.cli.pins import takes_pins

_DATA, _LAYOUT, _RECIPE, _OUTPUT = "Data", "Hardware", "Optimisation", "Output"
_RECOVERY = "Checkpoints and recovery"


def _flag(panel: str, text: str, *names: str, metavar: str | None = None, **more: Any) -> Any:
    more.setdefault("show_default", False)
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, **more)


@takes_pins
@takes_method_flags
@takes_data_flags
def train(
    model: options.Model,
    revision: options.Revision = None,
    out: Annotated[
        Path | None, _flag(_OUTPUT, "The run's folder. The same command again resumes.")
    ] = None,
    dry_run: Annotated[
        bool,
        _flag(
            _LAYOUT, "Step one rank without values, for any cluster. Needs no data.", "--dry-run"
        ),
    ] = False,
    seq_len: Annotated[
        int | None, _flag(_DATA, "Rows are cut at this many tokens.", show_default="1024")
    ] = None,
    global_batch: Annotated[int | None, _flag(_DATA, "Samples a step.", show_default="8")] = None,
    eval_every: Annotated[int | None, _flag(_DATA, "Also score it every so many steps.")] = None,
    plan: Annotated[Path | None, _flag(_LAYOUT, "A file from `meshfit plan train -o`.")] = None,
    cluster: Annotated[str | None, _flag(_LAYOUT, "Must match.", show_default="local")] = None,
    profile: Annotated[Path | None, _flag(_LAYOUT, "A file from `meshfit calibrate -o`.")] = None,
    nproc: Annotated[int | None, _flag(_LAYOUT, "Exactly this many local ranks.")] = None,
    precision: Annotated[
        str | None,
        _flag(
            _LAYOUT,
            "By default bf16, or fp16 on GPUs without it; fp32 on a CPU.",
            metavar="fp32|bf16|fp16|fp8",
            autocompletion=options.among("fp32 bf16 fp16 fp8"),
        ),
    ] = None,
    compile: Annotated[
        bool | None, _flag(_LAYOUT, "Compile the blocks.", show_default="if the run repays it")
    ] = None,
    hot_expert_share: options.HotExpertShare = None,
    steps: Annotated[int | None, _flag(_RECIPE, "Steps in all.", show_default="one epoch")] = None,
    epochs: Annotated[
        float | None, _flag(_RECIPE, "Train for this many passes over the data, such as 2.5.")
    ] = None,
    lr: Annotated[float | None, _flag(_RECIPE, "Learning rate.", show_default="5e-5")] = None,
    lr_schedule: Annotated[
        str | None, _flag(_RECIPE, "constant, linear, cosine or wsd.", show_default="constant")
    ] = None,
    warmup_steps: Annotated[int | None, _flag(_RECIPE, "Steps of rising rate.")] = None,
    warmup_ratio: Annotated[float | None, _flag(_RECIPE, "The warm-up's share of steps.")] = None,
    decay_ratio: Annotated[float | None, _flag(_RECIPE, "The share in which wsd decays.")] = None,
    min_lr: Annotated[float | None, _flag(_RECIPE, "The rate at which the decay ends.")] = None,
    weight_decay: Annotated[float | None, _flag(_RECIPE, "On every parameter.")] = None,
    decay_all: Annotated[
        bool | None, _flag(_RECIPE, "Decay the norms and biases too.", show_default="no")
    ] = None,
    clip: Annotated[
        float | None, _flag(_RECIPE, "Largest gradient norm; 0 for none.", show_default="1")
    ] = None,
    aux_loss: Annotated[
        float | None, _flag(_RECIPE, "Weight of the routers' balancing loss.", metavar="WEIGHT")
    ] = None,
    seed: Annotated[int | None, _flag(_RECIPE, "Sets the order.", show_default="0")] = None,
    from_scratch: Annotated[
        bool, _flag(_RECIPE, "Initialise the weights instead of loading them.", "--from-scratch")
    ] = False,
    save_every: Annotated[
        int | None, _flag(_RECOVERY, "Steps between checkpoints.", show_default="by their cost")
    ] = None,
    keep_checkpoints: Annotated[
        int | None, _flag(_RECOVERY, "The latest ones that are kept.", show_default="2")
    ] = None,
    restarts: Annotated[
        int | None,
        _flag(_RECOVERY, "Of local ranks, with no checkpoint between.", show_default="3"),
    ] = None,
    hang_timeout: Annotated[
        float | None,
        _flag(_RECOVERY, "Seconds until a rank counts as hung.", show_default="by the step time"),
    ] = None,
    accept_changes: Annotated[
        bool,
        _flag(_RECOVERY, "Resume with other data, batch or settings.", "--accept-changes"),
    ] = False,
    save_dtype: Annotated[
        str | None, _flag(_OUTPUT, "The result's precision.", metavar="fp32|bf16|fp16")
    ] = None,
    tensorboard: Annotated[
        bool, _flag(_OUTPUT, "Log to OUT/tensorboard.", "--tensorboard")
    ] = False,
    lora_alpha: Annotated[float | None, options.method("By default twice the rank.", "N")] = None,
    train_new_tokens: Annotated[
        bool | None,
        options.method("With LoRA, also train the embeddings of unlearnt template tokens.", ""),
    ] = None,
    merge: Annotated[
        bool,
        typer.Option("--merge", help="Add the adapters into the result.", rich_help_panel=_OUTPUT),
    ] = False,
    scratch: Annotated[
        Path | None, options.method("Where state goes on disk. By default --out.", "DIR")
    ] = None,
    as_json: options.Json = False,
    debug: options.Debug = False,
    **shared_flags: Any,
) -> None:
    """Train a model on this machine, or under torchrun, with the fastest layout that fits."""
    flags = dict(locals()) | shared_flags

    from meshfit import runtime
    from meshfit.report.check import dry_run_json, show_dry_run
    from meshfit.report.run import RunDisplay, outcome_json, show_outcome
    from meshfit.report.text import make_console
    from meshfit.runtime.run import LayoutRequest, Request
    from meshfit.training.job import Pins
    from meshfit.training.recipe import Recipe

    flags["pins"] = Pins.from_flags(**{name: flags[name] for name in Pins.model_fields})
    console = make_console(stderr=as_json)
    if dry_run:
        layout = LayoutRequest.from_flags(**{n: flags[n] for n in LayoutRequest.model_fields})
        with RunDisplay(console) as display:
            found = runtime.dry_run(layout, display)
        if as_json:
            options.print_json(dry_run_json(found))
        else:
            show_dry_run(console, found)
        return
    flags["recipe"] = Recipe.from_flags(**{name: flags[name] for name in Recipe.model_fields})
    request = Request.from_flags(**{name: flags.get(name) for name in Request.model_fields})
    with RunDisplay(console) as display:
        outcome = runtime.train(request, display)
    if outcome and as_json:
        options.print_json(outcome_json(outcome))
    elif outcome:
        show_outcome(console, outcome)
