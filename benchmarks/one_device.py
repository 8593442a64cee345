"""A Llama with random weights on one device, with no network."""

import argparse
import json
import math
import random
import statistics
import subprocess
import sys
import time
from tempfile import mkdtemp

import torch
from saving_cost import on_ranks

from meshfit.runtime.run import Request
from meshfit.runtime.trainer import Trainer

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SMALL = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 1000, "layers": 2}
STEPS, WARM_STEPS = 5, 2


def write_job(folder, sizes, rows, seq_len):
    config = {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8, **sizes}
    config |= {"num_hidden_layers": config.pop("layers"), "max_position_embeddings": seq_len}
    (folder / "config.json").write_text(json.dumps(config))
    ids = (random.choices(range(sizes["vocab_size"]), k=seq_len) for _ in range(rows))
    (folder / "rows.jsonl").write_text("\n".join(json.dumps({"input_ids": row}) for row in ids))


def step_alone(run, world, emit):
    trainer = Trainer(run, world)
    trainer.load_first_weights()
    records = [trainer.step() for _ in range(STEPS)][WARM_STEPS:]
    middle = records[-1].replace(step_s=statistics.median(r.step_s for r in records))
    return middle, trainer.prediction.mfu


def with_meshfit(folder, rows, seq_len, **flags):
    """The record of its median step, and the predicted MFU."""
    files = {"model": str(folder), "data": str(folder / "rows.jsonl"), "out": mkdtemp(dir=folder)}
    job = {"seq_len": seq_len, "global_batch": rows, "from_scratch": True, "nproc": 1}
    return on_ranks(step_alone, Request(**files, **job, **flags))[0]


def peer_step_s(model, loss_of, shape, micro_batch):
    """With fused AdamW and clipping. `loss_of` is also told of a step's last micro-batch."""
    optimizer, times = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
    parts = torch.randint(model.config.vocab_size, shape, device=DEVICE).split(micro_batch)
    for _ in range(STEPS):
        start_s = time.perf_counter()
        for part in parts:
            (loss_of(part, part is parts[-1]) / len(parts)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.get_device_module(DEVICE).synchronize()
        times.append(time.perf_counter() - start_s)
    return statistics.median(times[WARM_STEPS:])


def parse_or_be_peer(description, with_peer):
    """Gives the flags. Started by `best_peer`, it prints the peer's step time and exits."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the script")
    parser.add_argument("--rows", type=int, default=8)
    parser.add_argument("--seq-len", type=int, default=2048)
    parser.add_argument("--peer", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.peer:
        folder, size = arguments.peer
        print(with_peer(folder, (arguments.rows, arguments.seq_len), int(size)))
        sys.exit()
    return arguments


def best_peer(folder, rows):
    """The micro-batch and the time of the faster of the two largest that fit, or NaN if none does.

    Each is tried by this same command, with `--peer FOLDER SIZE`, in a process of its own.
    """
    times = {}
    for size in (rows >> halvings for halvings in range(rows.bit_length())):
        argv = [sys.executable, *sys.argv, "--peer", folder, str(size)]
        if len(times) < 2 and not (done := subprocess.run(argv, stdout=subprocess.PIPE)).returncode:
            times[size] = float(done.stdout.split()[-1])
    return min(times.items(), key=lambda pair: pair[1], default=(0, math.nan))
