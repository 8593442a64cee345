"""Trains with another trainer, and notes each step: `peers.py NAME MODEL DATA ROWS STEPS OUT`.

All of them compute in fp32, clip at 1, and use fused AdamW without weight decay, as meshfit does.
Those with several ranks run under torchrun.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import transformers
from torch import distributed as dist

RANK, RANKS = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


class Log:
    """The same lines as meshfit's `metrics.jsonl`."""

    def __init__(self, out):
        self._path, self.ended_s = out / "metrics.jsonl", time.perf_counter()

    def add(self, tokens):
        started_s, self.ended_s = self.ended_s, time.perf_counter()
        if RANK == 0:
            with self._path.open("a") as file:
                print(json.dumps({"step_s": self.ended_s - started_s, "tokens": tokens}), file=file)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 5e-5, (0.9, 0.95), weight_decay=0, fused=True)


def plain_steps(model):
    optimizer = adamw(model)

    def step(ids):
        model(ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def ddp_steps(model):
    dist.init_process_group("gloo")
    options = {"gradient_as_bucket_view": True, "static_graph": True}
    return plain_steps(torch.nn.parallel.DistributedDataParallel(model, **options))


def fsdp_steps(model):
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    mesh = dist.init_device_mesh("cpu", (RANKS,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return plain_steps(model)


def deepspeed_steps(model):
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    deepspeed.comm.torch.build_shm_op = lambda: None  # It would have to be compiled.
    deepspeed.init_distributed("gloo")
    config = {"train_micro_batch_size_per_gpu": 1, "gradient_clipping": 1.0}
    config["zero_optimization"] = {"stage": 1, "reduce_bucket_size": 25_000_000}
    engine, *_ = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)

    def step(ids):
        engine.backward(engine(ids, labels=ids, use_cache=False).loss)
        engine.step()

    return step


def by_hand(make_step, model, data, rows, steps, out):
    """Of equal rows."""
    ids, step, log = torch.tensor([row["input_ids"] for row in data]), make_step(model), Log(out)
    for batch in ids.split(rows)[:steps]:
        step(batch.tensor_split(RANKS)[RANK])
        log.add(batch.numel())


def with_trainer(flattens, model, data, rows, steps, out):
    """Its defaults pad each batch to its longest row."""
    log, tokens = Log(out), []

    def pad(batch):
        columns = ([torch.tensor(row[key]) for row in batch] for key in ("input_ids", "labels"))
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence(each, batch_first=True, padding_value=value)
            for each, value in zip(columns, (-1, -100), strict=True)
        )
        return {
            "input_ids": ids.clamp(min=0),
            "attention_mask": (ids >= 0).long(),
            "labels": labels,
        }

    def collate(batch):
        tokens.append(sum(len(row["input_ids"]) for row in batch))
        return (transformers.DataCollatorWithFlattening() if flattens else pad)(batch)

    class Timer(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            log.ended_s = time.perf_counter()

        def on_step_end(self, *_, **__):
            log.add(tokens.pop(0))

    model.config.use_cache = False  # With a cache, flattened rows would attend to each other.
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "use_cpu": True}
    arguments = transformers.TrainingArguments(
        out, per_device_train_batch_size=rows, max_steps=steps, **quiet
    )
    transformers.Trainer(model, arguments, collate, data, callbacks=[Timer()]).train()


PEERS = {
    "one-process": (by_hand, plain_steps),
    "ddp": (by_hand, ddp_steps),
    "fsdp2": (by_hand, fsdp_steps),
    "deepspeed": (by_hand, deepspeed_steps),
    "trainer": (with_trainer, False),
    "trainer-padding-free": (with_trainer, True),
}


def main(name, model, data, rows, steps, out):
    torch.set_flush_denormal(True)
    model = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).train()
    data, (train, how) = list(map(json.loads, Path(data).read_text().splitlines())), PEERS[name]
    train(how, model, data, int(rows), int(steps), Path(out))


if __name__ == "__main__":
    main(*sys.argv[1:])
