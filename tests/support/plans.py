"""Plans written out by hand, for tests that need a particular one."""

import itertools

from meshfit.hardware.shorthand import parse_shorthand
from meshfit.model.source import load_model
from meshfit.training.job import Job
from meshfit.training.plan import Plan, Stage


def make_plan(
    model="meta-llama/Llama-3.1-8B",
    cluster=None,
    *,
    dp=1,
    tp=1,
    layers=None,
    seq_len=2048,
    global_batch=16,
    micro_batch=1,
    precision="bf16",
    **stage,
):
    """`layers` gives each stage's count; `stage` holds further fields of every stage."""
    model = load_model(model)
    edges = [0, *itertools.accumulate(layers or [model.layers])]
    width = dp * tp
    stages = [
        Stage(chunks=[chunk], ranks=range(i * width, (i + 1) * width), dp=dp, tp=tp, **stage)
        for i, chunk in enumerate(itertools.pairwise(edges))
    ]
    cluster = cluster or f"{width * len(stages)}xh100-sxm"
    return Plan(
        job=Job(seq_len=seq_len, global_batch=global_batch, precision=precision),
        micro_batch=micro_batch,
        stages=stages,
        model=model,
        cluster=parse_shorthand(cluster) if isinstance(cluster, str) else cluster,
    )
