"""The cost model against worked examples, published rates, and what torch really does."""

import pytest
import torch
from support import tiny
from support.plans import make_plan
from torch.utils.flop_counter import FlopCounterMode

from meshfit.cost.collectives import ring
from meshfit.cost.profile import profile_for
from meshfit.hardware.shorthand import parse_shorthand
from meshfit.model.source import load_model
from meshfit.runtime.model import UnitModel
from meshfit.training.job import Sample
from meshfit.training.prediction import predict
from meshfit.training.step_time import StagePricer, step_times
from meshfit.training.unit_time import useful_flops
from meshfit.training.work import unit_works

LLAMA_8B = 8_030_261_248


def ring_of(cluster, devices):
    cluster = parse_shorthand(cluster)
    return ring(cluster, profile_for(cluster.device_types[0]), devices)


@pytest.mark.parametrize(
    ("cluster", "size", "published_gb_per_s"),
    # Bus bandwidths of an 8 GiB all-reduce, from stas00/ml-engineering and Oracle's samples.
    [("4xh200", 4, 363.3), ("4xb200", 4, 673.2), ("64xh100", 64, 386.6), ("16xa100", 16, 189.6)],
)
def test_all_reduce_against_published_rates(cluster, size, published_gb_per_s):
    took_s = ring_of(cluster, range(size)).all_reduce_s(2**33)
    bus_gb_per_s = 2**33 * 2 * (size - 1) / size / took_s / 1e9
    assert bus_gb_per_s == pytest.approx(published_gb_per_s, rel=0.15)


def test_a_group_is_priced_on_the_links_that_it_crosses():
    inside, one_a_node = ring_of("16xh100", [0, 1]), ring_of("16xh100", [0, 8])
    assert (inside.link, one_a_node.link) == ("nvlink", "infiniband")
    assert one_a_node.bytes_per_s == pytest.approx(400e9 / 8 * 0.85)  # One card of the eight.
    assert ring_of("1xp5.48xlarge+8xh100", [0, 8]).link == "ethernet"
    pair, all_eight = (ring_of("8xmi300x", range(size)).bytes_per_s for size in (2, 8))
    assert all_eight == pytest.approx(7 * pair)


@pytest.mark.parametrize(
    ("zero", "bytes_each"), [(0, 18), (1, 6 + 12 / 64), (2, 2 + 16 / 64), (3, 16 / 64)]
)
def test_state_by_zero_level(zero, bytes_each):
    memory = predict(make_plan(dp=64, zero=zero, global_batch=64)).fullest.memory
    state = memory.weights + memory.gradients + memory.optimizer
    assert state == pytest.approx(bytes_each * LLAMA_8B)


def test_the_fullest_stage_counts_not_the_mean():
    prediction = predict(make_plan(layers=[4, 4, 20, 4]))
    totals = [rank.memory.total_gib for rank in prediction.stage_memory]
    assert prediction.peak_memory_gib == totals[2] > 1.5 * sum(totals) / 4


def test_the_first_stage_holds_the_most_micro_batches():
    stages = predict(make_plan(layers=[8, 8, 8, 8])).stage_memory
    second, third = (stages[index].memory.activations for index in (1, 2))
    assert second / third == pytest.approx(3 / 2, rel=0.02)


def test_mfu_by_hand():
    prediction = predict(make_plan(dp=8, zero=3, seq_len=8192, global_batch=8))
    matrices = LLAMA_8B - 128256 * 4096 - 65 * 4096
    flops = 8 * (6 * matrices * 8192 + 32 * 3 * 4 * 4096 * 8192 * 8193 / 2)
    assert prediction.mfu == pytest.approx(flops / (8 * 989e12 * prediction.step_s))
    assert 0.2 < prediction.mfu < 0.7


def test_a_pipeline_takes_its_fill_and_its_slowest_stage():
    """With the slowest stage last, 1F1B takes one trip through the others plus all its work."""
    plan = make_plan(layers=[8, 8, 8, 8], global_batch=12)
    stage_s = [
        StagePricer(plan, i).compute_s("h100-sxm", plan.job.typical_sample) for i in range(4)
    ]
    times = step_times(plan)
    assert sum(times) - times.update == pytest.approx(sum(stage_s[:3]) + 12 * stage_s[3], rel=2e-3)


def test_the_slowest_card_sets_the_pace_of_an_even_split():
    def step_s(cluster):
        plan = make_plan("Qwen/Qwen3-0.6B", cluster, dp=2, global_batch=64)
        return sum(step_times(plan)._replace(data=0))

    assert step_s("1xrtx-3090+1xrtx-4090") == pytest.approx(step_s("2xrtx-3090"))


def test_a_slow_network_is_named_as_the_limit():
    slow = parse_shorthand("16xh100", network_gbps=10)
    assert "over ethernet" in predict(make_plan(cluster=slow, dp=16, zero=3)).limit


def test_a_step_is_priced_by_its_own_lengths():
    plan = make_plan(global_batch=2)
    full, short, unlabelled = Sample((2048,), 2048), Sample((256,), 256), Sample((2048,), 1)
    step_s = [sum(step_times(plan, [full, other])) for other in (short, unlabelled, full)]
    assert step_s == sorted(set(step_s))


def real_block(family, dtype, tokens):
    """A block's matmul FLOPs and the bytes that autograd keeps, counted in torch."""
    model = UnitModel(tiny.config(family), torch.device("cpu"))
    shapes = {name: p.shape for unit in model.named_parameters() for name, p in unit.items()}
    model.bind({n: torch.nn.Parameter(torch.randn(s, dtype=dtype) / 9) for n, s in shapes.items()})
    ids = torch.arange(tokens)[None] % tiny.VOCAB
    hidden, calls = model.embed(ids, torch.arange(tokens)[None], (tokens,))
    ignored = {p.untyped_storage().data_ptr() for p in model.module.parameters()}
    ignored |= {
        t.untyped_storage().data_ptr() for t in calls[0].kwargs.get("position_embeddings", ())
    }
    saved = {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.run_block(0, hidden, calls[0])
    with FlopCounterMode(display=False) as counter:
        model.run_block(0, hidden, calls[0])
    flops = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    return flops, sum(s.nbytes() for address, s in saved.items() if address not in ignored)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_saved_activations_are_those_that_autograd_keeps(tiny_model, family, dtype):
    work = unit_works(load_model(tiny_model(family)), 1, dtype.itemsize, False)[1]
    _, saved_bytes = real_block(family, dtype, 200)
    assert 200 * work.saved_bytes == pytest.approx(saved_bytes, rel=0.1)


@pytest.mark.parametrize("family", ["llama", "qwen3", "phi3", "gpt2"])
def test_matmul_flops_are_those_that_torch_counts(tiny_model, family):
    work = unit_works(load_model(tiny_model(family)), 1, 4, False)[1]
    flops, _ = real_block(family, torch.float32, 200)
    assert useful_flops(work, Sample((), 0), 200) == 3 * flops
