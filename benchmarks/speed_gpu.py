"""On one GPU, Llamas of 1B and 3B: meshfit against transformers, and against its own prediction.

Both compute in bf16, with fp32 state and clipping. transformers gets its fastest micro-batch.
"""

import sys
import tempfile
from pathlib import Path

import torch
from one_device import (
    DEVICE,
    SMALL,
    best_peer,
    parse_or_be_peer,
    peer_step_s,
    with_meshfit,
    write_job,
)
from tables import print_table

from meshfit.errors import MeshfitError

WAYS = {
    "eager": {"compile": False},
    "compiled": {"compile": True},
    "compiled fp8": {"compile": True, "precision": "fp8"},
}
LLAMA = {"intermediate_size": 8192, "vocab_size": 128256, "tie_word_embeddings": True}
MODELS = {
    "Llama 3.2 1B": LLAMA | {"hidden_size": 2048, "layers": 16},
    "Llama 3.2 3B": LLAMA | {"hidden_size": 3072, "layers": 28, "num_attention_heads": 24},
}


def with_transformers(folder, shape, micro_batch):
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).train()

    def loss_of(ids, _):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            return model(ids, labels=ids, use_cache=False).loss

    return peer_step_s(model, loss_of, shape, micro_batch)


def measure(name, sizes, rows, seq_len):
    with tempfile.TemporaryDirectory() as scratch:
        write_job(Path(scratch), sizes, rows, seq_len)
        _, peer_s = best_peer(scratch, rows)
        for way, flags in WAYS.items():
            try:
                ours = with_meshfit(Path(scratch), rows, seq_len, **flags)
                yield [f"{name}, {way}", *figures(*ours, peer_s)]
            except MeshfitError as error:
                print(f"{name}, {way}: {error}", file=sys.stderr)


def figures(ours, predicted_mfu, peer_s):
    time_ratio = ours.predicted_step_s / ours.step_s
    memory_ratio = ours.predicted_peak_memory_gib / ours.peak_memory_gib
    return [
        f"{ours.step_s:.3g} ({time_ratio - 1:+.0%})",
        f"{ours.peak_memory_gib:.3g} ({memory_ratio - 1:+.0%})",
        f"{predicted_mfu * time_ratio:.0%}",
        f"{peer_s / ours.step_s:.2f}",
    ]


def main():
    arguments = parse_or_be_peer(__doc__, with_transformers)
    shape = arguments.rows, arguments.seq_len
    if DEVICE != "cuda" and not arguments.small:
        sys.exit("There is no GPU. Add --small to try the script.")
    models = {"Small": SMALL} if arguments.small else MODELS
    rows = [row for name, sizes in models.items() for row in measure(name, sizes, *shape)]
    print_table(["Model", "Step s", "GiB", "MFU", "Speed against transformers"], rows)


if __name__ == "__main__":
    main()
