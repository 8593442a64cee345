import csv
import http.server
import json
import os
import random
import threading

import pytest
import torch
import transformers
from support import cli, tiny

import meshfit
from meshfit.model.families import FAMILIES
from meshfit.model.source import catalogue


def build(config):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config.get_text_config())


def cache_bytes(config, tokens):
    """What transformers' own cache holds after `tokens` tokens, in bf16."""
    config = config.get_text_config()
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    layers = transformers.DynamicCache(config=config).layers
    kept = sum(min(tokens, getattr(layer, "sliding_window", tokens)) for layer in layers)
    return 2 * 2 * heads * head_dim * kept


def assert_as_transformers(keys, folder):
    (folder / "config.json").write_text(json.dumps(keys))
    config = transformers.AutoConfig.from_pretrained(folder)
    found = meshfit.describe_model(folder)
    assert found["parameters"] == sum(p.numel() for p in build(config).parameters())
    assert found["kv_bytes_per_token"] == cache_bytes(config, 1)
    assert found["kv_bytes_at_32k"] == cache_bytes(config, 32768)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_sizes_equal_those_of_transformers(family, seed, tmp_path):
    rng = random.Random(seed)
    keys = {"model_type": family, "vocab_size": rng.randint(50, 999), "pad_token_id": 0}
    keys |= tiny.FAMILIES[family]
    for flag in ("tie_word_embeddings", "attention_bias", "mlp_bias"):
        if rng.random() < 0.7:
            keys[flag] = rng.random() < 0.5
    if family != "gpt2":
        keys |= {"num_hidden_layers": rng.randint(2, 9), "num_key_value_heads": rng.choice([1, 3])}
        keys |= rng.choice([{}, {"head_dim": 20}])
    keys |= {"gpt2": {"n_inner": 70}, "qwen3_moe": {"decoder_sparse_step": 2}}.get(family, {})
    assert_as_transformers(keys, tmp_path)


@pytest.mark.parametrize(
    "name", [n for n, keys in catalogue().items() if n not in keys.get("also", [])]
)
def test_catalogue_entries_read_as_in_transformers(name, tmp_path):
    assert_as_transformers(catalogue()[name], tmp_path)
    assert meshfit.describe_model(name) | {"name": ""} == meshfit.describe_model(tmp_path) | {
        "name": ""
    }


@pytest.mark.parametrize(
    ("name", "parameters", "active"),
    [
        ("meta-llama/Llama-3.1-70B", 70_553_706_496, 70_553_706_496),
        ("mistralai/mixtral-8x7b-v0.1", 46_702_792_704, 12_879_925_248),
        ("Qwen/Qwen3-30B-A3B", 30_532_122_624, 3_353_032_704),
        ("google/gemma-3-27b-it", 27_009_346_304, 27_009_346_304),
        ("HuggingFaceTB/SmolLM2-135M", 134_515_008, 134_515_008),
    ],
)
def test_published_sizes(name, parameters, active):
    found = cli.meshfit("model", name, "--json").json
    assert (found["parameters"], found["active_parameters"]) == (parameters, active)


def test_published_configs(request):
    folder = request.config.getoption("--published-configs")
    if folder is None:
        pytest.skip("needs --published-configs FOLDER")
    with (folder / "expected.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row["model_type"] in FAMILIES]
    assert rows
    for row in rows:
        found = meshfit.describe_model(folder / row["file"])
        for key in ("parameters", "active_parameters", "kv_bytes_per_token", "kv_bytes_at_32k"):
            assert found[key] == int(row.get(key) or row[f"{key}_bf16"]), (row["file"], key)


LLAMA = {"model_type": "llama", "vocab_size": 100} | tiny.FAMILIES["llama"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows(tmp_path, encoding):
    (tmp_path / "clean.json").write_text(json.dumps(LLAMA))
    text = "\r\n" + json.dumps(LLAMA, indent=2).replace("\n", "\r\n\r\n")
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    sizes = [meshfit.describe_model(p)["parameters"] for p in (tmp_path, tmp_path / "clean.json")]
    assert sizes[0] == sizes[1]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (json.dumps(LLAMA).replace("hidden_size", "hiden_size"), ["hidden_size", "hiden_size"]),
        (
            json.dumps(LLAMA).replace("num_key_value_heads", "num_key_value_head"),
            ["num_key_value_head:", "num_key_value_heads"],
        ),
        (json.dumps(LLAMA | {"num_hidden_layers": 0}), ["num_hidden_layers", "not 0"]),
        (json.dumps(LLAMA | {"hidden_size": "48"}), ["hidden_size", "whole number"]),
        (json.dumps(LLAMA | {"num_key_value_heads": 4}), ["must divide"]),
        (json.dumps(LLAMA | {"model_type": "bert"}), ["'bert'", "llama"]),
        ('{\n"model_type": "llama",\n}', ["line 3"]),
        ("[]", ["one JSON object"]),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, words):
    (tmp_path / "config.json").write_text(text)
    cli.meshfit("model", tmp_path).assert_refused("config.json", *words)


def test_a_missing_folder_is_not_looked_for_online(tmp_path):
    cli.meshfit("model", tmp_path / "gone").assert_refused("gone", "does not exist")


def test_a_misspelt_id_gets_the_nearest_without_a_network():
    cli.meshfit("model", "meta-llama/Lama-3.1-70B").assert_refused("meta-llama/Llama-3.1-70B")


class _Hub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_response(401)
        self.send_header("X-Error-Code", "GatedRepo" if "secret" in self.path else "RepoNotFound")
        self.send_header("Content-Length", "0")
        self.end_headers()

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.mark.parametrize(
    ("name", "words"),
    [("lab/secret", ["gated", "hf auth login"]), ("Qwen/Qwen3-8", ["Unknown", "Qwen/Qwen3-8B"])],
)
def test_the_hubs_refusals(tmp_path, name, words):
    with http.server.HTTPServer(("127.0.0.1", 0), _Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_OFFLINE": "0",
            "HF_HOME": str(tmp_path),
        }
        result = cli.spawn(cli.command("model", name), env=os.environ | hub)
        server.shutdown()
    result.assert_refused(name, *words)
