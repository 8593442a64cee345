"""vLLM's and SGLang's own handling of a command, on a CPU that poses as a node of H100s."""

import contextlib
import importlib.machinery
import importlib.metadata
import os
import sys
from unittest import mock

import pytest
from support.deployments import environment, words

from meshfit.model.source import catalogue

_QUIET = {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
_H100_MIB = 81559


def require(package, version):
    try:
        found = importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"needs {package} {version}: run `make test-export`")
    assert found == version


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
        keys["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[keys["model_type"]]]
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
    from vllm.usage.usage_lib import UsageContext
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models import registry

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
