"""The predicted memory against one traced rank. benchmarks/traced_memory.py has whole models."""

import pytest
from support.traced import UPCAST_LOGIT_BYTES, Case, predicted, traced_gib

from meshfit.units import GIB


@pytest.mark.parametrize("engine", ["fsdp", "meshfit"])
def test_the_prediction_is_close_to_a_traced_peak(engine):
    case = Case(engine, "meta-llama/Llama-3.2-1B", ranks=8, seq_len=2048, micro_batch=4, layers=3)
    traced, memory = traced_gib(case), predicted(case, UPCAST_LOGIT_BYTES)

    for kind in ("weights", "optimizer", "logits"):
        assert getattr(memory, kind) / GIB == pytest.approx(traced[kind], rel=0.03), kind
    # The prediction adds the head's peak to a block's, though they come at different moments.
    # With so few layers, that is a large share of the whole.
    assert 0.97 < memory.allocated_gib / sum(traced.values()) < 1.2
