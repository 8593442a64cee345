"""Plans for this machine, then fine-tunes SmolLM2-135M on Python's own documentation."""

import json
import subprocess
import sys
import time
from pathlib import Path
from pydoc_data.topics import topics

MODEL = "HuggingFaceTB/SmolLM2-135M"
SEQ_LEN, GLOBAL_BATCH = 64, 4
# The number of steps follows from the prediction, so that a slow machine also ends in time.
TRAINING_S, MOST_STEPS = 75, 32
# Short enough to be seen several times, so that the loss falls visibly in so few steps.
TOPICS = ("for", "while", "if", "with")


def run(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"\n$ meshfit {' '.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, "-m", "meshfit", *words]).returncode:
        sys.exit(status)


def main() -> None:
    folder = Path("runs") / time.strftime("demo-%Y%m%d-%H%M%S")
    folder.mkdir(parents=True)
    data, plan, out = folder / "python-docs.txt", folder / "plan.json", folder / "run"
    data.write_text("\n".join(topics[name] for name in TOPICS), encoding="utf-8")

    run("plan", "train", MODEL, "--seq-len", SEQ_LEN, "--global-batch", GLOBAL_BATCH, "-o", plan)
    step_s = json.loads(plan.read_text(encoding="utf-8"))["prediction"]["step_s"]
    steps = max(6, min(MOST_STEPS, int(TRAINING_S / step_s)))
    run(
        "train", MODEL, "--plan", plan, "--data", data, "--out", out, "--steps", steps, "--lr", 2e-4
    )

    import transformers

    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(out / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(out / "model")
    prompt = tokenizer('The "while" statement is used', return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=16, pad_token_id=tokenizer.eos_token_id)
    print(f"\nLoaded with from_pretrained, it writes: {tokenizer.decode(tokens[0])!r}")


if __name__ == "__main__":
    main()
