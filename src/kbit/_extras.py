"""Import what is optional, or say which extra of pyproject.toml brings it."""

import importlib
from typing import Any

EXTRAS = {
    "accelerate": "diffusers",
    "peft": "peft",
    "chardet": "hf",
    "cuda": "gpu",
    "datasets": "hf",
    "diffusers": "diffusers",
    "gguf": "hf",
    "huggingface_hub": "hf",
    "matplotlib": "plot",
    "onnx": "onnx",
    "onnxruntime": "onnx",
    "onnxscript": "onnx",
    "PIL": "hf",
    "soundfile": "audio",
    "soxr": "audio",
    "transformers": "hf",
    "triton": "gpu",
}


def require(module: str) -> Any:
    """Import an optional package, or a module of kbit that imports one."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        packages = (name.partition(".")[0] for name in (module, error.name or ""))
        if not (extra := next(filter(None, map(EXTRAS.get, packages)), None)):
            raise
        advice = f'run pip install ".[{extra}]" in a clone of kbit'
        raise ImportError(f"this needs kbit's `{extra}` extra ({error}); {advice}") from error
