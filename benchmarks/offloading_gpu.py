"""On one GPU, a Llama whose state exceeds an H100: meshfit against FSDP2's CPU offload.

It needs no network, and about 110 GiB of host memory. Each side runs in a process of its own, from
random weights, in bf16 with fp32 state and clipping. FSDP2 gets its fastest micro-batch.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from tables import print_table

from meshfit.runtime.trainer import Trainer

# Llama 3.1 8B's dimensions with 20 layers: 5.4B parameters, and 81 GiB of fp32 state.
SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256, "layers": 20}
SMALL = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000, "layers": 2}
STEPS, WARM_STEPS = 5, 2


def step_alone(run, world, emit):
    trainer = Trainer(run, world)
    trainer.load_first_weights()
    records = [trainer.step() for _ in range(STEPS)][WARM_STEPS:]
    return statistics.median(r.step_s for r in records), records[-1].predicted_step_s


def with_meshfit(folder, rows, seq_len, pins):
    from saving_cost import on_ranks

    from meshfit.runtime.run import Request

    files = {"model": str(folder), "data": str(folder / "rows.jsonl"), "out": folder / "out"}
    job = {"seq_len": seq_len, "global_batch": rows, "from_scratch": True, "nproc": 1}
    return on_ranks(step_alone, Request(**files, **job, pins=pins))[0]


def with_fsdp(folder, rows, micro_batch):
    from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
    from transformers import AutoConfig, AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
    torch.distributed.init_process_group(
        backend, store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder)).train()
    model.gradient_checkpointing_enable()
    policies = {
        "mesh": torch.distributed.init_device_mesh(device, (1,)),
        "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32),
        "offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda"),
    }
    for module in (*model.model.layers, model):
        fully_shard(module, **policies)
    optimizer, times = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    parts = torch.randint(model.config.vocab_size, rows, device=device).split(micro_batch)
    for _ in range(STEPS):
        start_s = time.perf_counter()
        for part in parts:
            model.set_requires_gradient_sync(part is parts[-1])
            (model(part, labels=part, use_cache=False).loss / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(device).synchronize()
        times.append(time.perf_counter() - start_s)
    return statistics.median(times[WARM_STEPS:])


def write_job(folder, sizes, rows, seq_len):
    config = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, **sizes}
    config |= {"num_hidden_layers": config.pop("layers"), "max_position_embeddings": seq_len}
    (folder / "config.json").write_text(json.dumps(config))
    ids = (random.choices(range(sizes["vocab_size"]), k=seq_len) for _ in range(rows))
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in ids))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--fsdp", nargs=2, help=argparse.SUPPRESS)
    arguments, peers = parser.parse_args(), {}
    rows, seq_len = arguments.rows, arguments.seq_len
    if arguments.fsdp:
        print(with_fsdp(Path(arguments.fsdp[0]), (rows, seq_len), int(arguments.fsdp[1])))
        return
    with tempfile.TemporaryDirectory() as scratch:
        write_job(Path(scratch), SMALL if arguments.small else SIZES, rows, seq_len)
        pins = {"offload": "host"} if arguments.small else {}
        ours_s, predicted_s = with_meshfit(Path(scratch), rows, seq_len, pins)
        for size in (size for size in (rows, rows // 2, rows // 4) if size and len(peers) < 2):
            argv = [sys.executable, *sys.argv, "--fsdp", scratch, str(size)]
            if (done := subprocess.run(argv, stdout=subprocess.PIPE)).returncode == 0:
                peers[size] = float(done.stdout.split()[-1])
    size = min(peers, key=peers.get)
    figures = ours_s, predicted_s, peers[size], peers[size] / ours_s
    head = ["meshfit, s", "Predicted, s", f"FSDP2 with {size} rows at a time, s", "Ratio"]
    print_table(head, [[f"{each:.2f}" for each in figures]])


if __name__ == "__main__":
    main()
