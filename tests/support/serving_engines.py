"""vLLM's and SGLang's own handling of a command, on a CPU that poses as a node of H100s."""

import contextlib
import importlib.machinery
import json
import os
import sys
from unittest import mock

import gguf
import numpy as np

from meshfit.model.source import catalogue
from support.deployments import environment, words

_QUIET = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_H100_MIB = 81559


class _Absent:
    """Imports compiled code that needs a GPU, and that no check calls, as empty modules."""

    def find_spec(self, name, path, target=None):
        if name.startswith(("torchvision", "vllm._C", "vllm.vllm_flash_attn")):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return mock.MagicMock(__path__=[], __spec__=spec)

    def exec_module(self, module):
        pass


def _prepare():
    os.environ.update(_QUIET)
    from transformers.utils import is_torchvision_available

    is_torchvision_available()  # It remembers the true answer.
    sys.meta_path.insert(0, _Absent())


def _with_folders(argv, models, folder):
    """Each model's name becomes a folder with its `config.json`."""
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    for name in set(argv) & (models.keys() | catalogue().keys()):
        keys = dict(catalogue()[models.get(name, name)])
        keys.pop("also", None)
        family = "llama" if name == "head" else keys["model_type"]  # As EAGLE's heads are.
        keys["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[family]]
        AutoConfig.for_model(**keys, dtype="bfloat16").save_pretrained(folder / name)
        argv = [str(folder / name) if word == name else word for word in argv]
    return argv


@contextlib.contextmanager
def _command(plan, process, folder, extra):
    name = plan.service.model.name
    argv = words(process, CHECKPOINT="checkpoint", DRAFT="head")
    with mock.patch.dict(os.environ, environment(process)):
        yield [*_with_folders(argv, {"checkpoint": name, "head": name}, folder), *extra]


def vllm_reader(folder):
    """A function from a process to its parsed arguments and its whole configuration."""
    _prepare()
    os.environ["VLLM_CACHE_ROOT"] = str(folder / "cache")
    import vllm.platforms
    from vllm.platforms.interface import DeviceCapability

    vllm.platforms._current_platform = vllm.platforms.interface.UnspecifiedPlatform()
    from vllm.platforms.cuda import NonNvmlCudaPlatform

    class H100(NonNvmlCudaPlatform):
        get_device_capability = classmethod(lambda cls, device_id=0: DeviceCapability(9, 0))
        get_device_name = classmethod(lambda cls, device_id=0: "NVIDIA H100")
        get_device_total_memory = classmethod(lambda cls, device_id=0: _H100_MIB * 2**20)
        device_count = classmethod(lambda cls: len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")))

    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models import registry
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    get_quantization_config("fp8")
    # Only now, since importing the kernels under CUDA would ask them what they can do.
    vllm.platforms._current_platform.__class__ = H100
    registry._run_in_subprocess = lambda function: function()
    parser, serve = FlexibleArgumentParser(), ServeSubcommand()
    serve.subparser_init(parser.add_subparsers(dest="subparser"))

    def read(plan, process, *extra):
        with _command(plan, process, folder, extra) as argv:
            args = parser.parse_args(argv[1:])
            serve.validate(args)
            args.model = args.model_tag
            engine = AsyncEngineArgs.from_cli_args(args)
            return args, engine.create_engine_config(UsageContext.OPENAI_API_SERVER, args.headless)

    return read


def sglang_reader(folder):
    """A function from a process to its arguments, once SGLang has resolved and checked them."""
    _prepare()
    from sglang.srt.arg_groups import memory_hook
    from sglang.srt.server_args import prepare_server_args

    def read(plan, process, *extra):
        with (
            _command(plan, process, folder, extra) as argv,
            mock.patch.object(memory_hook, "get_device_memory_capacity", return_value=_H100_MIB),
        ):
            assert argv[:2] == ["sglang", "serve"]
            args = prepare_server_args([*argv[2:], "--device", "cuda"])
            args.resolve_once()
            args.check_server_args()
            return args.resolved_dict()

    return read


def write_tiny_model(folder):
    """A Llama with random weights and a vocabulary of bytes: `config.json` and `model.gguf`."""
    hidden, layers, heads = 64, 2, 2
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": len(tokens),
        "max_position_embeddings": 1024,
    }
    (folder / "config.json").write_text(json.dumps(config))
    writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
    writer.add_context_length(1024)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(hidden)
    writer.add_block_count(layers)
    writer.add_head_count(heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(tokens)
    kinds = gguf.TokenType
    writer.add_token_types([kinds.UNKNOWN, kinds.CONTROL, kinds.CONTROL, *[kinds.BYTE] * 256])
    shapes = {"token_embd": (len(tokens), hidden), "output_norm": (hidden,)}
    for layer in range(layers):
        matrices = ["attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"]
        shapes |= {f"blk.{layer}.{name}": (hidden, hidden) for name in matrices}
        shapes |= {f"blk.{layer}.{name}": (hidden,) for name in ("attn_norm", "ffn_norm")}
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.1, shape).astype("f4") for name, shape in shapes.items()}
    # Only letters are likely, as the server refuses to send bytes that are not text.
    tensors["output"] = np.zeros((len(tokens), hidden), "f4")
    letters = slice(3 + ord("a"), 3 + ord("z"))
    tensors["output"][letters] = random.normal(0, 100, (25, hidden))
    for name, tensor in tensors.items():
        writer.add_tensor(f"{name}.weight", tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
