"""Which objects are the script's state, by the package that they come from and by the user's marks."""

import sys
import sysconfig
from collections.abc import Iterable
from enum import Enum, auto
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

from closeranks._util.imports import is_installed, is_library

_T = TypeVar("_T")


class Reach(Enum):
    OWN = auto()
    """The script, and modules that are not installed. Objects, classes, globals and frames are walked."""
    INSTALLED = auto()
    """A library that we do not know, and so may be the user's. Likewise, but for objects that run threads."""
    FRAMEWORK = auto()
    """Its objects are walked. Its globals, classes and frames hold only caches and registries."""
    SERVICE = auto()
    """It talks to the outside, or is plumbing. Nothing of it is walked, and nothing of it stops a job."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_STANDARD_SERVICES = _names("""
    _asyncio _csv _ctypes _frozen_importlib _frozen_importlib_external _io _lsprof _queue _socket _ssl
    _thread asyncio bdb bz2 cProfile codecs concurrent csv ctypes dbm doctest encodings ftplib gettext gzip
    http importlib inspect io logging lzma marshal mmap multiprocessing nt os pdb pickle posix profile
    pstats queue resource runpy sched select selectors shelve shutil signal smtplib socket socketserver
    sqlite3 ssl subprocess sys tarfile tempfile threading timeit traceback tracemalloc typing unittest
    urllib warnings xmlrpc zipfile zlib
""")
_SERVICES = _names("""
    _pytest absl aim aiobotocore aiohttp alive_progress anyio azure boto3 botocore clearml click closeranks
    codecarbon colorama comet_ml coverage debugpy dvclive execnet fastprogress filelock fsspec gcsfs google
    grpc h5py httpcore httpcore2 httpx httpx2 huggingface_hub hypothesis IPython ipykernel lmdb loguru
    matplotlib mlflow neptune neptune_scale nvtx opentelemetry pluggy progressbar prometheus_client psutil
    pydevd pynvml pytest pytest_timeout ray redis requests rich s3fs sacred sentry_sdk structlog swanlab
    tensorboard tensorboardX tensorflow tqdm trackio typer urllib3 visdom viztracer wandb xdist zmq
    lightning.fabric.loggers lightning.pytorch.loggers lightning.pytorch.profilers pytorch_lightning.loggers
    accelerate.tracking accelerate.logging torch
""")
_FRAMEWORKS = _names("""
    PIL accelerate albumentations antlr4 apex attr attrs bitsandbytes cv2 datasets deepspeed diffusers dill
    einops evaluate flash_attn functorch gym gymnasium hydra jax jinja2 joblib kornia librosa lightning
    lightning_fabric lightning_utilities megatron ml_collections mpmath msgspec multiprocess networkx nltk
    numba numpy omegaconf packaging pandas peft pkg_resources polars pyarrow pydantic pydantic_core
    pytorch_lightning regex safetensors scipy sentencepiece setuptools six sklearn sympy tensordict tiktoken
    timm tokenizers torchao torchaudio torchdata torchgen torchmetrics torchtitan torchvision
    transformer_engine transformers triton trl typing_extensions tyro webdataset xformers xxhash yaml
    closeranks.integrations torch.amp torch.ao torch.autograd.grad_mode torch.cpu.amp torch.cuda.amp
    torch.distributed.algorithms torch.distributions torch.nn torch.optim torch.quasirandom torch.utils.data
    torch.utils._contextlib torch.utils.hooks
""")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + "/"

_marks: dict[int, tuple[Any, frozenset[str]]] = {}
_marks_kept = 0


def transient(value: _T, *attributes: str) -> _T:
    """Mark an object, or only these attributes of it, as not state. Returns the object.

    It is for a cache, or anything else that a step's result does not depend on, and for large data that never
    changes. closeranks does not look inside it, does not bring it back, and never stops a job over it.
    """
    global _marks_kept
    if not all(isinstance(name, str) for name in attributes):
        raise TypeError(f"cr.transient takes one object and names of its attributes, not {attributes!r}")
    if value is None or isinstance(value, int | float | str | bytes):
        raise TypeError(
            f"cr.transient cannot mark a plain {type(value).__name__}. Mark the object that holds it, as in "
            "cr.transient(owner, 'attribute')."
        )
    _, before = _marks.get(id(value), (None, frozenset(attributes)))
    _marks[id(value)] = value, (before and attributes and before | frozenset(attributes)) or frozenset()
    if len(_marks) > 2 * _marks_kept:  # Let go of those that nothing else holds.
        for key in [key for key, mark in _marks.items() if sys.getrefcount(mark[0]) <= 2]:
            del _marks[key]
        _marks_kept = len(_marks)
    return value


def marked() -> Iterable[int]:
    """The ids of the objects that have a mark."""
    return _marks.keys()


def is_transient(value: Any) -> bool:
    mark = _marks.get(id(value))
    return mark is not None and not mark[1]


def transient_attributes(value: Any) -> frozenset[str]:
    mark = _marks.get(id(value))
    return frozenset() if mark is None else mark[1]


def is_standard_service(module: str) -> bool:
    return module.partition(".")[0] in _STANDARD_SERVICES


def is_scripts_code(frame: FrameType) -> bool:
    is_ours = str(frame.f_globals.get("__name__")).startswith("closeranks.")
    return not is_ours and not is_library(frame.f_code.co_filename)


def is_plumbing_hook(value: Any) -> bool:
    """The loop registers hooks of its own, and so does FSDP2's first forward. Each process keeps its own."""
    while callable(value) and not isinstance(value, type):
        inner = (
            value.func if isinstance(value, partial) else getattr(value, "__dict__", {}).get("__wrapped__")
        )
        if inner is None:
            is_function = isinstance(value, FunctionType | MethodType)
            return is_function and str(value.__module__).startswith(
                ("closeranks.", "torch.distributed.fsdp.")
            )
        value = inner
    return False


_libraries: set[str] = set()


def not_libraries(modules: set[str]) -> set[str]:
    """Of these names in `sys.modules`. It remembers the libraries, so a spare calls it in advance."""
    for name in modules - _libraries:
        module = sys.modules.get(name)
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and is_library(file):
            _libraries.add(name)
    return modules - _libraries


class Scope:
    def __init__(self) -> None:
        self._prefixes: tuple[str, ...] = ("__main__.", "closeranks.demo.")
        """Of the packages that count as the script's own, wherever they are."""
        self._known: dict[tuple[str, str | None], Reach] = {}

    def add(self, package: str) -> None:
        self._prefixes += (f"{package}.",)
        self._known.clear()

    def of_module(self, name: Any) -> Reach:
        module = sys.modules.get(name) if isinstance(name, str) else None
        if module is None or not hasattr(module, "__dict__"):
            return self._reach(str(name), "")
        return self.of_globals({"__name__": name, "__file__": vars(module).get("__file__")})

    def of_globals(self, variables: dict[str, Any]) -> Reach:
        file = variables.get("__file__")
        return self._reach(str(variables.get("__name__")), file if isinstance(file, str) else None)

    def own_modules(self, names: set[str]) -> list[ModuleType]:
        """As `of_globals` would say, but quick for the thousands of modules that are installed."""
        added = {name for name in names if f"{name}.".startswith(self._prefixes)}
        modules = (sys.modules.get(name) for name in added | not_libraries(names))
        return [
            each for each in modules if type(each) is ModuleType and self.of_globals(vars(each)) is Reach.OWN
        ]

    def _reach(self, name: str, file: str | None) -> Reach:
        if (name, file) not in self._known:
            self._known[name, file] = self._classify(name, file or "")
        return self._known[name, file]

    def _classify(self, name: str, file: str) -> Reach:
        parts = name.split(".")
        prefixes = [".".join(parts[:length]) for length in range(len(parts), 0, -1)]
        if f"{name}.".startswith(self._prefixes):
            return Reach.OWN
        if parts[0] in sys.stdlib_module_names and (not file or file.startswith(_STANDARD_LIBRARY)):
            return Reach.SERVICE if is_standard_service(name) else Reach.FRAMEWORK
        # A file of the user's may be called datasets.py or evaluate.py.
        if is_installed(file) or not file or parts[0] in ("closeranks", "torch"):
            for prefix in prefixes:
                if prefix in _FRAMEWORKS:
                    return Reach.FRAMEWORK
                if prefix in _SERVICES:
                    return Reach.SERVICE
        if not is_installed(file) and file.startswith(_STANDARD_LIBRARY):
            return Reach.FRAMEWORK
        return Reach.INSTALLED if is_installed(file) or not file.endswith(".py") else Reach.OWN
