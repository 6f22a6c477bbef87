"""Compile the fake CUDA libraries, generating a stub for every function that the C sources do not define."""

import hashlib
import importlib.util
import os
import re
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from filelock import FileLock

SOURCE_DIRECTORY = Path(__file__).parent
CACHE_DIRECTORY = Path(tempfile.gettempdir()) / f"fake_cuda-{os.getuid()}"
NVIDIA_DIRECTORY = Path(sysconfig.get_path("purelib")) / "nvidia"
INCLUDE_DIRECTORY = NVIDIA_DIRECTORY / "cu13" / "include"

CUDART = "libcudart.so.13"
DRIVER = "libcuda.so.1"
CUDNN = "libcudnn.so.9"
NVML = "libnvidia-ml.so.1"
SOURCE_BY_LIBRARY = {CUDART: "runtime.cpp", DRIVER: "driver.c", NVML: "nvml.c", "libcublas.so.13": "blas.c"}

# A stub uses the first template whose pattern matches the function name. NAME is replaced by that name.
STUB_TEMPLATES = [
    (r"^(cublas|cublasLt|cudnn)Create", "int NAME(void **handle) { *handle = (void *)8; return 0; }"),
    (r"^cublasGetMathMode", "int NAME(void *handle, int *mode) { *mode = 0; return 0; }"),
    (r"^cublasGetStatus|^cudnnGetErrorString", 'const char *NAME() { return "stub"; }'),
    (r"^cublasSgemm", 'int NAME() { log_call("blas NAME fp32"); return 0; }'),
    (r"^cublasHgemm", 'int NAME() { log_call("blas NAME fp16"); return 0; }'),
    (r"^cublas.*([gG]emm|Matmul$)", 'int NAME() { log_call("blas NAME unknown"); return 0; }'),
    (r"^cublas.geam|^cudnn(.*Forward|ReduceTensor)$", 'int NAME() { log_call("blas NAME"); return 0; }'),
    (r"^cudnnBackend", "int NAME() { return 3000; }"),  # CUDNN_STATUS_NOT_SUPPORTED: no cuDNN graphs.
    (r"^cudnnGetVersion$", "long NAME() { return 92000; }"),
    (r"^cudnnGetReduction.*Size$", "int NAME(void *h, void *op, void *x, void *y, long *n) { *n = 0; return 0; }"),
    (r"", "int NAME() { return 0; }"),
]


def get_provider_path() -> Path:
    """Return the path of onnxruntime-gpu's CUDA provider library."""
    return Path(importlib.util.find_spec("onnxruntime").origin).parent / "capi/libonnxruntime_providers_cuda.so"


def build_libraries() -> Path:
    """Build the libraries unless cached, and return their directory. cuDNN and TensorRT are in subdirectories."""
    CACHE_DIRECTORY.mkdir(mode=0o700, exist_ok=True)
    if CACHE_DIRECTORY.lstat().st_uid != os.getuid():
        raise PermissionError(f"{CACHE_DIRECTORY} is owned by another user: set TMPDIR to a private directory")
    sources = b"".join(path.read_bytes() for path in sorted(SOURCE_DIRECTORY.glob("*")) if path.is_file())
    installed_paths = [get_provider_path(), *sorted(NVIDIA_DIRECTORY.glob("*/lib/*"))]
    modification_times = [(path, path.stat().st_mtime_ns) for path in installed_paths]
    library_directory = CACHE_DIRECTORY / hashlib.sha256(sources + repr(modification_times).encode()).hexdigest()[:16]
    with FileLock(CACHE_DIRECTORY / "lock"):
        if not library_directory.is_dir():
            with tempfile.TemporaryDirectory(dir=CACHE_DIRECTORY) as temporary_directory:
                _compile_libraries(Path(temporary_directory) / "build").rename(library_directory)
    return library_directory


def _compile_libraries(output_directory: Path) -> Path:
    functions_by_library = _list_provider_imports()
    for library, names in functions_by_library.items():
        for real_library in NVIDIA_DIRECTORY.glob(f"*/lib/{library}"):  # A CUDA build of torch imports more functions.
            names |= _list_exported_functions(real_library)
    cudart = output_directory / CUDART
    _compile_library(cudart, functions_by_library.pop(CUDART), "-lstdc++")
    _compile_library(output_directory / "cudnn" / CUDNN, functions_by_library.pop(CUDNN), cudart)
    for library, names in functions_by_library.items():
        _compile_library(output_directory / library, names, cudart)
    # These only let the TensorRT provider load, without which ONNX Runtime cannot list any provider's kernels.
    tensorrt_provider = get_provider_path().with_name("libonnxruntime_providers_tensorrt.so")
    undefined_symbols = _run_tool("nm", "--dynamic", "--undefined-only", tensorrt_provider)
    nvinfer_functions = set(re.findall(r" U ((?:create|get)[A-Z]\w+)", undefined_symbols))
    _compile_library(output_directory / "tensorrt" / "libnvinfer.so.10", nvinfer_functions, cudart)
    _compile_library(output_directory / "tensorrt" / "libnvonnxparser.so.10", set(), cudart)
    return output_directory


def _list_provider_imports() -> dict[str, set[str]]:
    """Return the functions that the CUDA provider imports, by library."""
    provider_path = get_provider_path()
    linked_libraries = re.findall(r"NEEDED.*\[(libcu.+)\]", _run_tool("readelf", "--dynamic", provider_path))
    functions_by_library = {library: set() for library in [*linked_libraries, DRIVER, CUDNN, NVML]}
    for line in _run_tool("nm", "--dynamic", "--undefined-only", provider_path).splitlines():
        name, _, library = line.split()[-1].partition("@")
        if library in functions_by_library:
            functions_by_library[library].add(name)
        elif re.match(r"cu[A-Z]", name):  # Driver symbols have no version that names their library.
            functions_by_library[DRIVER].add(name)
    # Functions that the provider resolves at run time appear as strings, not as symbols.
    for name, prefix in re.findall(rb"\0((cu|cudnn)[A-Z]\w*)(?=\0)", provider_path.read_bytes()):
        functions_by_library[DRIVER if prefix == b"cu" else CUDNN].add(name.decode())
    return functions_by_library


def _list_exported_functions(library: Path) -> set[str]:
    return set(re.findall(r" T (_*cu\w+)", _run_tool("nm", "--dynamic", "--defined-only", library)))


def _compile_library(library: Path, function_names: set[str], *link_inputs: str | Path) -> None:
    library.parent.mkdir(parents=True, exist_ok=True)
    stub_source = Path(f"{library}.c")
    stub_source.write_text('#include "fake_cuda.h"\n' + "".join(map(_generate_stub, sorted(function_names))))
    version_script = Path(f"{library}.map")  # Callers require symbols whose version is the library's name.
    version_script.write_text(f"{library.name.replace('-', '_')} {{ global: *; }};\n")
    sources = [stub_source]
    if library.name in SOURCE_BY_LIBRARY:
        sources.append(SOURCE_DIRECTORY / SOURCE_BY_LIBRARY[library.name])
    include_flags = [f"-I{SOURCE_DIRECTORY}", f"-I{INCLUDE_DIRECTORY}"]
    link_flags = [f"-Wl,-soname,{library.name}", f"-Wl,--version-script={version_script}", *link_inputs]
    _run_tool("gcc", "-shared", "-fPIC", *include_flags, "-o", library, *sources, *link_flags)


def _generate_stub(name: str) -> str:
    """Return a weak definition, which a definition in a source file overrides."""
    template = next(template for pattern, template in STUB_TEMPLATES if re.search(pattern, name))
    return f"__attribute__((weak)) {template.replace('NAME', name)}\n"


def _run_tool(*command: str | Path) -> str:
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
