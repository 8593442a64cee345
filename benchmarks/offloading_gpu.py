"""On one GPU, a Llama whose state exceeds an H100: meshfit against FSDP2's CPU offload.

It needs no network, and about 110 GiB of host memory. Each side runs in a process of its own, from
random weights, in bf16 with fp32 state and clipping. FSDP2 gets its fastest micro-batch.
"""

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

# Llama 3.1 8B's dimensions with 20 layers: 5.4B parameters, and 81 GiB of fp32 state.
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "layers": 20}


def with_fsdp(folder, rows, micro_batch):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    backend = "cpu:gloo,cuda:nccl" if DEVICE == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).train()
    model.gradient_checkpointing_enable()
    policies = {
        "mesh": torch.distributed.init_device_mesh(DEVICE, (1,)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=DEVICE == "cuda"),
    }
    for module in (*model.model.layers, model):
        fully_shard(module, **policies)

    def loss_of(ids, last):
        model.set_requires_gradient_sync(last)
        return model(ids, labels=ids, use_cache=False).loss

    return peer_step_s(model, loss_of, rows, micro_batch)


def main():
    arguments = parse_or_be_peer(__doc__, with_fsdp)
    rows, seq_len = arguments.rows, arguments.seq_len
    with tempfile.TemporaryDirectory() as scratch:
        write_job(Path(scratch), SMALL if arguments.small else SIZES, rows, seq_len)
        pins = {"offload": "host"} if arguments.small else {}
        ours, _ = with_meshfit(Path(scratch), rows, seq_len, pins=pins)
        size, peer_s = best_peer(scratch, rows)
    figures = ours.step_s, ours.predicted_step_s, peer_s, peer_s / ours.step_s
    head = ["meshfit, s", "Predicted, s", f"FSDP2 with {size} rows at a time, s", "Ratio"]
    print_table(head, [[f"{each:.2f}" for each in figures]])


if __name__ == "__main__":
    main()
