"""Plans, serves, replays and calibrates with `llama-server`, and then predicts other traffic.

The engine and the client share the machine, so the engine gets all its cores but one.
"""

import argparse
import itertools
import json
import math
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from gguf_file import write_gguf
from tables import print_table

PORT, TARGET = 18400, ("--ttft-ms", 60000, "--tpot-ms", 2000)
FIGURES = {"tpot_ms": "p50", "output_tokens_per_s": None, "ttft_ms": "p90"}


def command(*arguments):
    return [sys.executable, "-m", "meshfit", *map(str, arguments)]


def meshfit(*arguments):
    done = subprocess.run(command(*arguments, "--json"), stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def write_trace(path, seed, count, prompt, answer, rate=1.0):
    """Poisson arrivals, with log-normal lengths of those medians."""
    rng = random.Random(seed)
    times = itertools.accumulate(rng.expovariate(rate) for _ in range(count))

    def length(median):
        return math.ceil(median * min(4, rng.lognormvariate(0, 0.6)))

    lines = ["arrival_s,input_tokens,output_tokens"]
    lines += (f"{at},{length(prompt)},{length(answer)}" for at in times)
    path.write_text("\n".join(lines))
    return path


def cell(found, name, statistic):
    measured, predicted = (each[name] for each in (found, found["predicted"]))
    if statistic:
        measured, predicted = measured[statistic], predicted[statistic]
    return f"{measured:.3g} ({predicted / measured - 1:+.0%})"


def measure(folder, plan, short, other, shares):
    def replay(name, trace, rate, *flags):
        flags += ("--url", f"127.0.0.1:{PORT}", "--plan", plan, "-o", folder / f"{name}.json")
        found = meshfit("replay", "--trace", trace, "--rate", rate, *flags)
        assert found["completed"] == found["requests"], found["notes"]
        print(name, f"took {found['duration_s']:.0f} s.", *found["notes"], file=sys.stderr)
        return found

    def row(title, found):
        return [title, *(cell(found, *figure) for figure in FIGURES.items())]

    flood = replay("capacity", other, 1000)
    capacity = flood["completed"] / flood["duration_s"]
    print(f"It completes {capacity:.2f} requests a second at most.", file=sys.stderr)
    rows = [row("The short replay, before calibrating", replay("short", short, 0.5 * capacity))]
    meshfit("calibrate", folder / "short.json", "-o", own := folder / "own.toml")
    for share in shares:
        found = replay(f"at-{share}", other, share * capacity, "--profile", own)
        rows.append(row(f"{share:.0%} of capacity", found))
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--requests", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a folder for the plan and the replays")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        write_gguf(arguments.model, weights := folder / "model.gguf")
        short = write_trace(folder / "short.csv", 2 * arguments.seed, 40, 96, 16)
        other = write_trace(
            folder / "other.csv", 2 * arguments.seed + 1, arguments.requests, 64, 24
        )
        flags = ("--engine", "llama.cpp", "--cluster", "local", "--weights", "fp16", *TARGET)
        flags += ("--trace", short, "--rate", 0.2, "-o", plan := folder / "plan.json")
        meshfit("plan", "serve", arguments.model, *flags)
        threads = ("--threads", max(1, len(os.sched_getaffinity(0)) - 1))
        argv = command("serve", plan, "--model", weights, "--port", PORT, "--", *threads)
        with subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) as server:
            try:
                assert "is healthy" in server.stdout.readline()
                rows = measure(folder, plan, short, other, (0.3, 0.5, 0.7))
            finally:
                server.terminate()
    print_table(["Traffic", "Median ms a token", "Tokens a second", "p90 ms to the first"], rows)


if __name__ == "__main__":
    main()
