"""Compares learning rates, warm-up and decay on SmolLM2-135M, for full tuning and for LoRA.

The model learns to answer "What does X do?" with the first sentence of X's docstring in Python's
standard library. Each run is scored on the answers of held-out modules, and on unrelated plain
text, whose loss rises as the model forgets. Runs use transformers and peft in one process, whose
gradients equal meshfit's, with meshfit's other defaults.

Each result is appended to `--results` as it comes, and a run that is already there is not repeated.
"""

import argparse
import ast
import dataclasses
import itertools
import json
import math
import random
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers
from tables import print_table

from meshfit.training.recipe import BETAS, EPSILON, Recipe

MODEL = "HuggingFaceTB/SmolLM2-135M"
GLOBAL_BATCH, LORA_RANK = 4, 16
HELD_OUT_ROWS, PLAIN_PIECES, PLAIN_TOKENS = 80, 8, 96
SHORT_STEPS, LONG_STEPS, SEEDS = 30, 120, (0, 1)
RATES = {"full": (1e-5, 3e-5, 1e-4, 3e-4, 1e-3), "lora": (1e-4, 3e-4, 1e-3, 3e-3)}
# Each is a schedule and the share of the steps that warm up.
SCHEDULES = (("constant", 0.0), ("cosine", 0.1), ("linear", 0.1), ("linear", 0.0), ("wsd", 0.1))

# A sample is its tokens and the number of them that belong to the prompt.
Sample = tuple[list[int], int]


@dataclass(frozen=True, order=True)
class Run:
    """The settings that the comparison varies."""

    method: str
    lr: float
    schedule: str
    warmup_ratio: float
    steps: int
    seed: int


UNTUNED = Run("full", lr=0.0, schedule="constant", warmup_ratio=0.0, steps=0, seed=0)


def docstring_rows(path: Path) -> Iterator[tuple[str, str]]:
    """Yields a question and its answer for each public function and class of a module."""
    for node in ast.parse(path.read_bytes()).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and not node.name.startswith("_"):
            paragraph = " ".join((ast.get_docstring(node) or "").split("\n\n")[0].split())
            sentence = paragraph.split(". ")[0].removesuffix(".")
            if 6 <= len(sentence.split()) <= 25:
                yield f"User: What does {path.stem}.{node.name} do?\nAssistant:", f" {sentence}."


def docstring_samples(tokenizer) -> tuple[list[Sample], list[Sample]]:
    """Returns the training samples and the held-out ones, which come from other modules."""
    splits = ([], [])
    for index, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))):
        for row in docstring_rows(path):
            prompt, answer = tokenizer(list(row)).input_ids
            splits[index % 5 == 0].append(([*prompt, *answer, tokenizer.eos_token_id], len(prompt)))
    return splits[0], random.Random(0).sample(splits[1], HELD_OUT_ROWS)


def plain_samples(tokenizer, path: Path) -> list[Sample]:
    """Returns evenly spaced pieces of a text."""
    tokens = tokenizer(" ".join(path.read_text().split())).input_ids
    stride = len(tokens) // PLAIN_PIECES
    return [(tokens[piece * stride :][:PLAIN_TOKENS], 1) for piece in range(PLAIN_PIECES)]


def token_losses(model, samples: list[Sample]) -> torch.Tensor:
    """Returns the loss of each labelled token. Positions that restart keep the samples apart."""
    tokens = torch.tensor([token for ids, _ in samples for token in ids])
    positions = torch.cat([torch.arange(len(ids)) for ids, _ in samples])
    prompt_lengths = torch.tensor([prompt for ids, prompt in samples for _ in ids])
    (labelled,) = torch.where(positions >= prompt_lengths)
    logits = model(
        input_ids=tokens[None],
        position_ids=positions[None],
        logits_to_keep=labelled - 1,
        use_cache=False,
    ).logits[0]
    return torch.nn.functional.cross_entropy(logits, tokens[labelled], reduction="none")


@torch.no_grad()
def mean_loss(model, samples: list[Sample]) -> float:
    batches = (samples[start : start + 8] for start in range(0, len(samples), 8))
    return torch.cat([token_losses(model, batch) for batch in batches]).mean().item()


def tuned_model(run: Run, samples: list[Sample]):
    """Returns the model after the run. The seed sets the samples' order and LoRA's first values."""
    torch.manual_seed(run.seed)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if run.method == "lora":
        adapters = peft.LoraConfig(
            r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear"
        )
        model = peft.get_peft_model(model, adapters)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, run.lr, BETAS, EPSILON, weight_decay=0, fused=True)
    name = {"constant": "constant_with_warmup", "wsd": "warmup_stable_decay"}
    scheduler = transformers.get_scheduler(
        name.get(run.schedule, run.schedule),
        optimizer,
        num_warmup_steps=math.ceil(run.warmup_ratio * run.steps),
        num_training_steps=run.steps,
        scheduler_specific_kwargs=(
            {"num_decay_steps": run.steps // 5} if run.schedule == "wsd" else None
        ),
    )
    shuffler = random.Random(run.seed)
    epochs = (shuffler.sample(samples, len(samples)) for _ in itertools.count())
    order = itertools.chain.from_iterable(epochs)
    for _ in range(run.steps):
        token_losses(model, list(itertools.islice(order, GLOBAL_BATCH))).mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, Recipe().clip)
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
    return model


class Comparison:
    """Scores runs, and keeps their results in a JSON Lines file."""

    def __init__(self, results: Path, plain_text: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        self.training, self.held_out = docstring_samples(tokenizer)
        self.plain = plain_samples(tokenizer, plain_text)
        self.results = results
        results.touch()
        lines = map(json.loads, results.read_text().splitlines())
        self.losses = {Run(**line["run"]): line["losses"] for line in lines}

    def score(self, run: Run) -> list[float]:
        """Returns the losses on the held-out answers and on the plain text."""
        if run not in self.losses:
            model = tuned_model(run, self.training)
            self.losses[run] = [mean_loss(model, self.held_out), mean_loss(model, self.plain)]
            line = json.dumps({"run": dataclasses.asdict(run), "losses": self.losses[run]})
            with self.results.open("a") as file:
                print(line, file=file)
        return self.losses[run]


def compare(comparison: Comparison, method: str) -> None:
    """Sweeps the rate, then the schedule at the best rate, then the rate again in longer runs."""
    rates = [Run(method, lr, "cosine", 0.1, SHORT_STEPS, 0) for lr in RATES[method]]
    best = min(rates, key=lambda run: comparison.score(run)[0])
    for seed, (schedule, warmup_ratio) in itertools.product(SEEDS, SCHEDULES):
        comparison.score(Run(method, best.lr, schedule, warmup_ratio, SHORT_STEPS, seed))
    # A common choice that takes no account of the method serves as a baseline.
    comparison.score(Run(method, 5e-5, "constant", 0.0, SHORT_STEPS, 0))
    for lower in rates[: rates.index(best) + 1][-2:]:
        comparison.score(dataclasses.replace(lower, steps=LONG_STEPS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--results", type=Path, required=True, help="A JSON Lines file.")
    parser.add_argument("--plain-text", type=Path, default="/usr/share/common-licenses/GPL-3")
    arguments = parser.parse_args()
    comparison = Comparison(arguments.results, arguments.plain_text)
    comparison.score(UNTUNED)
    for method in RATES:
        compare(comparison, method)
    print_table(
        ["Method", "Rate", "Schedule", "Warm-up", "Steps", "Seed", "Held-out loss", "Plain text"],
        [
            [*map(str, dataclasses.astuple(run)), *(f"{loss:.3f}" for loss in losses)]
            for run, losses in sorted(comparison.losses.items())
        ],
    )


if __name__ == "__main__":
    main()
