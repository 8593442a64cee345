"""Tunes a base model on 30 chats, and counts the prompts that it then answers and stops on.

`meshfit train` tunes SmolLM2-135M with its Instruct version's tokenizer, fully and with LoRA. The
result is loaded with transformers or peft, and `generate()` takes its stop tokens from the saved
generation config. A reply answers if it holds the expected word, and stops if it ends at its first
`<|im_end|>`, within 48 tokens.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from tables import print_table

BASE, TOKENIZER = "HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"
STOP_TOKEN, MAX_NEW_TOKENS = "<|im_end|>", 48
SETTINGS = ("", "--epochs 3", "--lora 16", "--lora 16 --epochs 3", "--lr 5e-5 --lr-schedule linear")

# Each chat is a question and its answer, in which the expected word stands between asterisks.
TRAINED = (
    ("Which planet is the largest?", "The largest planet is *Jupiter*."),
    ("What do bees make?", "Bees make *honey*."),
    ("Who wrote Hamlet?", "William *Shakespeare* wrote it."),
    ("What is the capital of Japan?", "Its capital is *Tokyo*."),
    ("How many days are in a week?", "A week has *seven* days."),
    ("What colour is a ripe banana?", "A ripe banana is *yellow*."),
    ("Name the largest ocean.", "That is the *Pacific* Ocean."),
    ("What is frozen water called?", "It is called *ice*."),
    ("Which language is spoken in Brazil?", "People there speak *Portuguese*."),
    ("What is the opposite of hot?", "The opposite of hot is *cold*."),
    ("Which organ pumps blood?", "The *heart* pumps blood through the body."),
    ("Where is the Eiffel Tower?", "It stands in *Paris*, beside the Seine."),
    ("What do pandas eat?", "They eat mostly *bamboo*."),
    ("Tell me which month follows March.", "*April* follows March."),
    ("Who painted the Mona Lisa?", "*Leonardo* da Vinci painted it."),
    ("Which gas do plants take in?", "They take in *carbon* dioxide, and give off oxygen."),
    ("How many legs does a spider have?", "A spider has *eight* legs."),
    ("What is a young dog called?", "A young dog is a *puppy*."),
    ("Name the highest mountain.", "Mount *Everest* is the highest."),
    ("Which river flows through Cairo?", "The *Nile* flows through it."),
    ("What is wine made from?", "Wine is made from *grapes*."),
    ("I need the chemical symbol for gold.", "The symbol is *Au*."),
    ("On which continent is Kenya?", "Kenya is in East *Africa*."),
    ("What does a thermometer measure?", "It measures *temperature*."),
    ("Which season comes after winter?", "*Spring* comes next."),
    ("Who first walked on the Moon?", "Neil *Armstrong* did, in 1969."),
    ("What shape has three sides?", "A *triangle* has three sides."),
    ("Which animal has a trunk?", "The *elephant* has one. It drinks and smells with it."),
    ("In which direction does the sun rise?", "It rises in the *east*."),
    ("What is the currency of India?", "India uses the *rupee*."),
)
UNSEEN = (
    ("What is the capital of Italy?", "*Rome*"),
    ("Which planet is called the red planet?", "*Mars*"),
    ("Who developed the theory of relativity?", "*Einstein*"),
    ("What colour is grass?", "*green*"),
    ("Which language is spoken in Mexico?", "*Spanish*"),
    ("What is cheese made from?", "*milk*"),
    ("Name the largest hot desert.", "*Sahara*"),
    ("In which country is the Great Wall?", "*China*"),
    ("Which river flows through London?", "*Thames*"),
    ("What force pulls things to the ground?", "*gravity*"),
)


def write_chats(path: Path) -> None:
    with path.open("w") as file:
        for question, answer in TRAINED:
            messages = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer.replace("*", "")},
            ]
            print(json.dumps({"messages": messages}), file=file)


def load_result(folder: Path):
    """Returns the tuned model and its tokenizer, loaded as a user would load them."""
    is_adapter = (folder / "adapter_config.json").exists()
    loader = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=torch.float32)
    if is_adapter:
        # peft does not read an adapter's generation config.
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def replies(model, tokenizer, chats: list[list[dict[str, str]]]) -> list[str]:
    """Returns the greedy reply to each chat, with its special tokens but without padding."""
    tokenizer.padding_side = "left"
    prompts = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    # The tokenizer pads with the stop token, so replies are padded with a token that none holds.
    padding = tokenizer.convert_tokens_to_ids("<empty_output>")
    generated = model.generate(**prompts, max_new_tokens=MAX_NEW_TOKENS, pad_token_id=padding)
    new_tokens = generated[:, prompts["input_ids"].shape[1] :]
    return [tokenizer.decode(tokens[tokens != padding]) for tokens in new_tokens]


def counts(model, tokenizer) -> list[str]:
    """Counts the replies that answer and that stop, for the trained and the unseen prompts."""
    cells = []
    for chats in (TRAINED, UNSEEN):
        texts = replies(model, tokenizer, [[{"role": "user", "content": q}] for q, _ in chats])
        words = (answer.split("*")[1] for _, answer in chats)
        answered = sum(
            bool(re.search(rf"\b{word}\b", text, re.IGNORECASE))
            for word, text in zip(words, texts, strict=True)
        )
        stopped = sum(text.endswith(STOP_TOKEN) and text.count(STOP_TOKEN) == 1 for text in texts)
        cells += [f"{answered} of {len(chats)}", f"{stopped} of {len(chats)}"]
        print(*map(repr, texts[:3]), sep="\n", flush=True)
    return cells


def tuned_row(flags: str) -> list[str]:
    with tempfile.TemporaryDirectory() as scratch:
        data, out = Path(scratch, "chats.jsonl"), Path(scratch, "run")
        write_chats(data)
        command = ["train", BASE, "--tokenizer", TOKENIZER, "--data", data, "--out", out]
        subprocess.run([sys.executable, "-m", "meshfit", *command, *shlex.split(flags)], check=True)
        steps = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])["step"]
        return [f"`{flags}`" if flags else "None", str(steps), *counts(*load_result(out / "model"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--flags", action="append", help="Other flags to try, such as --flags='--lora 8'."
    )
    settings = parser.parse_args().flags or SETTINGS
    base = transformers.AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32)
    untuned = ["Untuned", "0", *counts(base, transformers.AutoTokenizer.from_pretrained(TOKENIZER))]
    print_table(
        [
            "Flags",
            "Steps",
            "Trained: answers",
            "Trained: stops",
            "Unseen: answers",
            "Unseen: stops",
        ],
        [untuned, *map(tuned_row, settings)],
    )


if __name__ == "__main__":
    main()
