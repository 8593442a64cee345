"""`make test-gpu`: the same harness on every visible GPU, over NCCL."""

import shutil

import pytest
import torch
from support import cli, parity, ranks, reference, tiers, tiny

from meshfit.runtime import session
from meshfit.training.plan_file import save_plan
from meshfit.training.price.prediction import predict

pytestmark = pytest.mark.gpu

ROWS = tiny.ragged_rows([140, 9, 23, 23, 2, 301, 17])
WIDE_HEADS = {"hidden_size": 192}  # Fused kernels need a head's width to be a multiple of 8.


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.05)])
@pytest.mark.parametrize("zero", range(4))
def test_zero_levels(tiny_model, tmp_path, zero, precision, tolerance):
    model = tiny_model("llama", tie_word_embeddings=True, **WIDE_HEADS)
    flags = {
        "dp": torch.cuda.device_count(),
        "zero": zero,
        "precision": precision,
        "micro_batch": 1,
    }
    outcome, _ = parity.assert_parity(model, ROWS, tmp_path, tolerance, **flags)
    assert not outcome.plan.cluster.on_cpu
    assert outcome.plan.world_size == torch.cuda.device_count()


@pytest.mark.parametrize("family", ["gemma2", "gpt2", "mistral", "qwen3_moe"])
def test_families(tiny_model, tmp_path, family):
    parity.assert_parity(tiny_model(family), ROWS, tmp_path, recompute=2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "model",
    [
        "meta-llama/Llama-3.1-8B",
        "google/gemma-2-9b",
        "Qwen/Qwen3-30B-A3B",
        "deepseek-ai/DeepSeek-V3",
    ],
)
def test_every_axis_that_the_gpus_allow(model, precision):
    """On one GPU too, selective recomputation reaches the ring's kernels."""
    assert cli.meshfit("check", model, "--precision", precision, "--json").json["passed"]


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_moe"])
@pytest.mark.timeout(600)
def test_compiled_blocks(tiny_model, tmp_path, monkeypatch, family):
    monkeypatch.setattr(session, "train_rank", ranks.train_really_compiled)
    parity.assert_parity(tiny_model(family), ROWS, tmp_path, 1e-4, compile=True, recompute=1)


@pytest.mark.parametrize("compile_", ["--no-compile", "--compile"])
@pytest.mark.timeout(600)
def test_fp8(compile_):
    pytest.importorskip("torchao")
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with fp8")
    flags = ("--precision", "fp8", "--zero", 0, compile_, "--json")
    assert cli.meshfit("check", "meta-llama/Llama-3.1-8B", *flags).json["passed"]


def test_resuming(tiny_model, tmp_path):
    model, data = tiny_model(**WIDE_HEADS), tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    for steps, zero in [(2, 3), (4, 1)]:
        flags = {"global_batch": len(ROWS), "lr": 1e-3, "steps": steps, "zero": zero}
        outcome = parity.run(model, data, tmp_path / "out", **flags)
    _, history = reference.train(model, [ROWS] * 4, lr=1e-3)
    losses = [record.loss for record in outcome.records]
    assert losses == pytest.approx([loss for loss, _ in history], rel=0.01)


def test_saving_in_the_background_and_the_recorded_times(tiny_model, tmp_path):
    model, data = tiny_model(**WIDE_HEADS), tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    flags = {"global_batch": len(ROWS), "lr": 1e-3, "precision": "fp32", "keep_checkpoints": 9}
    parity.run(model, data, tmp_path / "on", steps=8, save_every=2, **flags)
    parity.run(model, data, tmp_path / "ends", steps=2, **flags)
    found = cli.meshfit("diagnose", tmp_path / "on", "--json").json
    assert all(rank["compute_s"] > 0 for rank in found["ranks"])
    for step in (4, 6, 8):
        shutil.rmtree(tmp_path / f"on/checkpoints/step-{step:08}")
    parity.assert_close(*(parity.read_checkpoint(tmp_path / name) for name in ("on", "ends")), 1e-4)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("seed", range(len(tiers.TIER_SETS)))
def test_tiers_with_pinned_memory_and_streams(tiny_model, tmp_path, monkeypatch, seed, late):
    if late:
        monkeypatch.setattr(session, "train_rank", tiers.train_with_late_transfers)
    model, data = tiny_model(**WIDE_HEADS), tiny.write_jsonl(tmp_path / "rows.jsonl", ROWS)
    flags = {"global_batch": len(ROWS), "precision": "fp32", "nproc": 1, "recompute": 1}
    plan = parity.run(model, data, tmp_path / "first", steps=1, **flags).plan
    chosen = tiers.TIER_SETS[seed] | {"activations": ["host", "disk"][seed % 2]}
    stage = plan.stages[0].replace(tiers=chosen | {"device_update_share": 0.5})
    save_plan(predict(plan.replace(stages=[stage])), tmp_path / "plan.json")
    outcome = parity.run(
        model, data, tmp_path / "out", steps=4, lr=1e-3, plan=tmp_path / "plan.json"
    )
    _, history = reference.train(model, [ROWS] * 4, lr=1e-3)
    assert [r.loss for r in outcome.records] == pytest.approx([h[0] for h in history], rel=1e-4)
