"""Fake CUDA libraries, on which ONNX Runtime's real CUDA provider runs without a GPU. See docs/devices.md."""

import os
from pathlib import Path

from tests.support.fake_cuda import build


def get_environment(log_path: Path | None = None, cudnn: bool = True, capability: int = 90) -> dict[str, str]:
    """Return the environment in which a process and its children load the fake libraries. Truncates log_path."""
    library_directory = build.build_libraries()
    directories = [library_directory, library_directory / "cudnn"] if cudnn else [library_directory]
    library_names = sorted(path.name for directory in directories for path in directory.glob("libcu*[0-9]"))
    variables = {
        "LD_LIBRARY_PATH": ":".join(map(str, directories)),
        # Preloading overrides the real libraries, which ONNX Runtime and torch load by absolute path.
        "LD_PRELOAD": ":".join(library_names),
        "ORT_ENABLE_CUDNN_FLASH_ATTENTION": "0",  # That kernel needs cuDNN graphs.
        "FAKE_CUDA_SM": str(capability),
    }
    if log_path:
        log_path.write_text("")
        variables["FAKE_CUDA_LOG"] = str(log_path.resolve())
    return os.environ | variables
