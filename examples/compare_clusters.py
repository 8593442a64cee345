"""Predicts how fast each of the clusters in this folder would fine-tune one model."""

from pathlib import Path

import meshfit

for cluster in sorted(Path(__file__).parent.glob("*.toml")):
    found = meshfit.plan_training("Qwen/Qwen3-8B", str(cluster), seq_len=4096, global_batch=64)
    best = found["plans"][0]
    print(f"{cluster.stem}: {best['step_s']:.1f} s a step, in {best['peak_memory_gib']:.0f} GiB")
