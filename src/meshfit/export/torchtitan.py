"""A plan as a TorchTitan recipe: a Python module with a function that builds the configuration."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping

from meshfit.export.command import Command, writing
from meshfit.export.exported import Exported
from meshfit.export.torchtitan_model import Flavor, find_flavor
from meshfit.export.uniform import BALANCED_ROUTING_NOTE, Uniform, heading, uniform
from meshfit.training.plan import Plan
from meshfit.training.recipe import Recipe

NAME, VERSION = "torchtitan", "0.4.0"
MODULE, FUNCTION = "meshfit_plan", "trainer"
_SCHEDULES = {"gpipe": "GPipe", "1f1b": "1F1B", "interleaved": "1F1B"}  # With one chunk a stage.
_INDENT = "    "
_ATTENTION = "models.common.attention"


class _Source:
    """Python source for calls, and the imports that they need."""

    def __init__(self) -> None:
        self._names: defaultdict[str, set[str]] = defaultdict(set)

    def name(self, module: str, name: str) -> str:
        self._names[module].add(name.split(".")[0])
        return name

    def call(self, module: str, name: str, **arguments: object) -> str:
        return f"{self.name(module, name)}({_keywords(arguments)})"

    @property
    def imports(self) -> list[str]:
        pairs = sorted(self._names.items())
        return [
            f"from torchtitan.{path} import {', '.join(sorted(names))}" for path, names in pairs
        ]


def _indented(text: str) -> str:
    return "\n".join(_INDENT + line for line in text.split("\n"))


def _items(items: list[str]) -> str:
    if len(items) < 2 and not any("\n" in item for item in items):
        return "".join(items)
    return "\n" + _indented(",\n".join(items)) + ",\n"


def _keywords(arguments: Mapping[str, object]) -> str:
    """A value that is a string is source already."""
    return _items([f"{key}={value}" for key, value in arguments.items()])


def export(plan: Plan, source: str) -> Exported:
    flavor = find_flavor(plan.model, plan.job.seq_len)
    run, code = uniform(plan, NAME, source), _Source()
    body = [
        *(f'os.environ["{name}"] = "{value}"' for name, value in run.environment.items()),
        f"parallelism = {_parallelism(run, code)}",
        *_model(run, flavor, code),
        f"return {_trainer(run, flavor, code)}",
    ]
    standard = [f"import {name}" for name in ("dataclasses", "os") if _uses(body, name)]
    lines = [
        f'"""Run with: torchrun ... -m torchtitan.train --module {MODULE} --config {FUNCTION}"""',
        "",
        # Not in the first two lines, where Python would read "coding:" in a name as an encoding.
        heading(plan),
        "",
        *([*standard, ""] if standard else []),
        *code.imports,
        "",
        "",
        f"def {FUNCTION}() -> Trainer.Config:",
        *map(_indented, body),
        "",
    ]
    return Exported(NAME, "\n".join(lines), f"torchtitan {VERSION}", _notes(run, flavor))


def command(exported: Exported) -> Command:
    setup = (
        *writing(exported, f"{MODULE}.py"),
        'export PYTHONPATH="$folder${PYTHONPATH:+:$PYTHONPATH}"',
    )
    words = f'-m torchtitan.train --module {MODULE} --config {FUNCTION} "$@"'
    note = "The recipe is inside the script, whose arguments go to torchtitan.train."
    return Command(setup, words, (*exported.notes, note), (exported.checked_against,))


def _uses(lines: list[str], module: str) -> bool:
    return any(re.search(rf"\b{module}\.", line) for line in lines)


def _gathers_keys(run: Uniform) -> bool:
    return run.layout.split.cp > 1 and run.layout.split.cp_kind == "ring"


def _parallelism(run: Uniform, code: _Source) -> str:
    layout, split = run.layout, run.layout.split
    keys: dict[str, object] = {
        "data_parallel_replicate_degree": layout.copies // layout.shards,
        # The context ranks always shard the state too.
        "data_parallel_shard_degree": layout.shards // split.cp,
        # The default frees the weights after the forward pass, except in a pipeline.
        "fsdp_reshard_after_forward": '"default"' if layout.zero == 3 else '"never"',
        "fsdp_defer_gradient_reduction": layout.zero == 0,
        "tensor_parallel_degree": split.tp,
        "enable_sequence_parallel": split.sequence_parallel,
        "context_parallel_degree": split.cp,
        "expert_parallel_degree": split.ep,
        "pipeline_parallel_degree": layout.pp,
    }
    if _gathers_keys(run):
        balancer = code.call("distributed.context_parallel", "HeadTailCPLoadBalancer.Config")
        keys["context_parallel_load_balancer"] = balancer
    if layout.pp > 1:
        schedule = "Interleaved1F1B" if layout.chunks > 1 else _SCHEDULES[layout.schedule]
        parts = [f'*(f"layers.{{i}}" for i in range{chunk})' for chunk in run.chunks]
        parts[0] = f'"tok_embeddings", {parts[0]}'
        parts[-1] += ', "norm", "lm_head"'
        lists = _items([f"[{part}]" for part in parts])
        keys |= {
            "pipeline_parallel_schedule": json.dumps(schedule),
            "num_pp_microbatches": run.micro_batches,
            "pipeline_parallel_module_fqns_per_model_part": f"[{lists}]",
        }
    return code.call("config.parallelism", "ParallelismConfig", **keys)


def _model(run: Uniform, flavor: Flavor, code: _Source) -> list[str]:
    plan = run.plan
    # The default kernel takes neither gathered keys nor fp32.
    flex = _gathers_keys(run) or plan.job.precision != "bf16"
    build = code.name(f"models.{flavor.package}", "build_model_config")
    keys = {
        "parallelism": "parallelism",
        "seq_len": plan.job.seq_len,
        "attn_backend": '"flex"' if flex else '"varlen"',
    }
    arguments = _items(
        [json.dumps(flavor.name), *(f"{key}={value}" for key, value in keys.items())]
    )
    lines = [f"model = {build}({arguments})"]
    if "compiled" not in plan.options:
        regions = ["loss"] if "fused-loss" in plan.options else []
        lines.append(f"model.local_compile_regions = {json.dumps(regions)}")
    if run.balances_routing:
        experts = code.name("models.common.moe", "MoE.Config")
        router = code.name("models.common.moe", "RoundRobinTokenChoiceTopKRouter.Config")
        lines += [
            f"for _, moe, _, _ in model.traverse({experts}):",
            f"{_INDENT}names = [field.name for field in dataclasses.fields({router})]",
            f"{_INDENT}kept = {{name: getattr(moe.router, name) for name in names}}",
            f"{_INDENT}moe.router = {router}(**kept)",
        ]
    if transforms := _transforms(run, flavor, flex, code):
        apply = code.name("config.transform", "transform_model_config_")
        lines += [f"transforms = [{_items(transforms)}]", f"model = {apply}(model, transforms)"]
    return lines


def _context_kernels(run: Uniform, flavor: Flavor, flex: bool, code: _Source) -> str:
    """Each attention class of the model, and the one that replaces it."""
    gathers, module = _gathers_keys(run), f"{_ATTENTION}.cp_attention"
    if flavor.package == "deepseek_v3":
        new = "AllGatherKVMLAFlexAttention" if gathers else "UlyssesMLAAttention"
        old = code.name(f"{_ATTENTION}.mla", "MLAAttention")
        return f"{{{old}: {code.name(f'{_ATTENTION}.cp_mla', new)}}}"
    olds = ["FlexInnerAttention" if flex else "VarlenInnerAttention"]
    olds += ["SlidingWindowFlexInnerAttention"] if flavor.shape.window else []
    prefix = "AllGatherKV" if gathers else "Ulysses"
    pairs = [f"{code.name(_ATTENTION, old)}: {code.name(module, prefix + old)}" for old in olds]
    return f"{{{_items(pairs)}}}"


def _transforms(run: Uniform, flavor: Flavor, flex: bool, code: _Source) -> list[str]:
    split, options, found = run.layout.split, run.plan.options, {}
    if split.cp > 1:
        kernels: object = _context_kernels(run, flavor, flex, code)
        found["ContextParallelTransform"] = {"inner_attention_map": kernels}
    if "async-tp" in options and split.tp > 1:
        found["AsyncTensorParallelTransform"] = {
            "enable_sequence_parallel": True,
            "disable_inplace_wgrad_accum": True,
        }
    if "fused-dispatch" in options and split.ep > 1:
        sharing = split.cp * (split.tp if split.sequence_parallel else 1)
        found["TokenDispatcherTransform"] = {
            "dispatcher": code.name("models.common.moe.token_dispatcher", "DeepEPTokenDispatcher"),
            "num_max_tokens_per_rank": run.layout.micro_batch * run.plan.job.seq_len // sharing,
        }
    return [code.call("config.transform", name, **keys) for name, keys in found.items()]


def _trainer(run: Uniform, flavor: Flavor, code: _Source) -> str:
    job, pure = run.plan.job, "pure-bf16" in run.plan.options
    remat = "None"
    if run.recomputed or run.layout.selective:
        policy = "FullActivationRematConfig" if run.recomputed else "DefaultActivationRematConfig"
        remat = code.call("distributed.activation_remat", policy)
    training = code.call(
        "config",
        "TrainingConfig",
        max_context_length=job.seq_len,
        num_tokens_per_microbatch_per_dp_rank=run.layout.micro_batch * job.seq_len,
        num_tokens_per_train_step=job.global_batch * job.seq_len,
        dtype='"bfloat16"' if pure else '"float32"',
        mixed_precision_param='"bfloat16"' if job.precision == "bf16" else '"float32"',
        mixed_precision_reduce='"bfloat16"' if pure else '"float32"',
        disable_cuda_graphs=True,
    )
    adamw = code.call("components.optim", "AdamW.Config", pattern='".*"', lr=Recipe().lr)
    optimizer = code.call(
        "components.optim", "OptimizersContainer.Config", optimizers=f"[{_items([adamw])}]"
    )
    texts = code.name("components.data.text_datasets", "DATASETS") + '["c4"]'
    packed = code.call("components.data", "ConcatThenSplitPackingConfig", dataset=texts)
    return code.call(
        "trainer",
        "Trainer.Config",
        model="model",
        parallelism="parallelism",
        training=training,
        activation_remat=remat,
        loss=code.call(
            "components.loss", "CrossEntropyLoss.Config", global_vocab_size="model.vocab_size"
        ),
        hf_assets_path=f'"./assets/hf/{flavor.package}-{flavor.name}"',
        dataloader=code.call("components.data", "GrainDataLoader.Config", dataset=packed),
        optim=code.call("components.optim", "Optim.Config", optimizer=optimizer),
    )


def _notes(run: Uniform, flavor: Flavor) -> tuple[str, ...]:
    notes = [
        *run.notes,
        f"The model is TorchTitan's {flavor.package} {flavor.name}, which has the plan's "
        "dimensions. Its rotary base, norms and routing are its own, whatever config.json says.",
    ]
    if _gathers_keys(run):
        notes.append(
            "TorchTitan has no ring, so the same keys travel in one all-gather. That takes more "
            "memory and overlaps less than predicted."
        )
    if run.balances_routing:
        notes.append(BALANCED_ROUTING_NOTE)
    notes.append(
        "A plan has no data, tokenizer or learning rate, so the recipe's are placeholders. Set "
        "hf_assets_path, dataloader, optim, training.steps and checkpointer in it."
    )
    return tuple(notes)
