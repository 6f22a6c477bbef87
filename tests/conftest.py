"""Shared fixtures and hooks. Fixtures import the project lazily, so a unit test only pays for what it imports."""

import contextlib
import gc
import os
import signal
import sys
import tempfile

import pytest

from tests.support.paths import NO_CONTENTION_SITE, ROOT
from tests.support.plugins import install_distribution
from tests.support.tiny_models import save_model

GC_THRESHOLD = 50_000
"""Allocations between garbage collections. At Python's default, collections take a quarter of an import of torch."""
FAKE_PLUGIN_SOURCE = """
from dataclasses import replace
from benchmark.engines.registry import BUILT_IN_ENGINES
entry = replace(BUILT_IN_ENGINES["onnxruntime"], target="tests.support.fake_engines:{class_name}", **{overrides})
"""


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests that take minutes")
    parser.addini("unit_timeout", "timeout in seconds for each test in tests/unit")
    parser.addini("slow_timeout", "timeout in seconds for each test marked slow or gpu")


def pytest_configure():
    gc.set_threshold(GC_THRESHOLD)
    # TensorFlow then skips its eager import of Keras, which nothing here uses and which takes a third of its own.
    os.environ["TF_USE_LEGACY_KERAS"] = "1"
    # A background job ignores these signals, and subprocesses would inherit SIG_IGN. Tests send them to subprocesses.
    for signal_number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(signal_number) == signal.SIG_IGN:
            signal.signal(signal_number, lambda *_: None)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    from tests.support.scheduling import FileGroupScheduling

    return FileGroupScheduling(config, log) if config.getoption("dist") == "loadfile" else None


@pytest.hookimpl(tryfirst=True)  # `-m gpu` must see the markers added here.
def pytest_collection_modifyitems(config, items):
    from benchmark.measure.gpu import list_gpu_names

    for item in items:
        if item.path.is_relative_to(ROOT / "tests" / "gpu"):
            item.add_marker(pytest.mark.gpu)
        _add_tier_timeout(config, item)
        if item.get_closest_marker("slow") and not config.getoption("--slow"):
            item.add_marker(pytest.mark.skip(reason="needs --slow"))
        if item.get_closest_marker("gpu") and not list_gpu_names():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


def pytest_collection_finish():
    gc.freeze()  # Later collections skip the objects of every imported module.


@pytest.hookimpl(tryfirst=True)  # Fixtures also run models.
def pytest_runtest_setup():
    """Run this process's models on one thread: on shared cores, OpenMP threads mostly spin-wait for each other."""
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(1)


def _add_tier_timeout(config, item):
    """Override the default timeout for slow, GPU and unit tests, unless a timeout marker or --timeout sets one."""
    if item.get_closest_marker("timeout") or config.getoption("timeout") is not None:
        return
    if item.get_closest_marker("slow") or item.get_closest_marker("gpu"):
        item.add_marker(pytest.mark.timeout(float(config.getini("slow_timeout"))))
    elif item.path.is_relative_to(ROOT / "tests" / "unit"):
        item.add_marker(pytest.mark.timeout(float(config.getini("unit_timeout"))))


@pytest.fixture(scope="session", autouse=True)
def _isolate_temporary_directory(tmp_path_factory):
    """Give each pytest process a private TMPDIR: runs that share one are serialized, and tests assert no timings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
        patch.setattr(tempfile, "tempdir", os.environ["TMPDIR"])
        yield


@pytest.fixture(scope="session", autouse=True)
def _disable_contention_measurement():
    """Make every worker report zero contention, because parallel tests do contend for the CPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", NO_CONTENTION_SITE, prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def plugin_directory(tmp_path_factory):
    """A site directory of every process. Workers find what a test installs in it, with no new fork server."""
    site_directory = tmp_path_factory.mktemp("plugins")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site_directory)
        patch.setenv("PYTHONPATH", str(site_directory), prepend=os.pathsep)
        yield site_directory


@pytest.fixture(scope="session")
def get_tiny_model(tmp_path_factory):
    """`get_tiny_model("bert")` returns the directory of a cached tiny checkpoint. See `save_model` for arguments."""
    model_directories = {}

    def get_model_directory(architecture, model_class="AutoModel", **overrides):
        key = repr((architecture, model_class, overrides))
        if key not in model_directories:
            output_directory = tmp_path_factory.mktemp(architecture)
            model_directories[key] = str(save_model(architecture, output_directory, model_class, **overrides))
        return model_directories[key]

    return get_model_directory


@pytest.fixture(scope="session")
def onnx_dir(tmp_path_factory):
    """The artifact cache that the session shares."""
    return str(tmp_path_factory.mktemp("artifacts"))


@pytest.fixture(scope="session")
def workers():
    """The WorkerManager that the session shares. Its fork servers start on first use."""
    from benchmark.execution.workers.manager import WorkerManager
    from exporters.steps import TORCH_PRELOAD

    with WorkerManager(verbose=bool(os.environ.get("BENCHMARK_TEST_VERBOSE"))) as manager:
        manager.fork_servers[TORCH_PRELOAD] = manager.get_fork_server((*TORCH_PRELOAD, "tests.support.warm_exporter"))
        yield manager


@pytest.fixture
def working_directory(tmp_path, monkeypatch, workers):
    """An empty working directory. Runs in this process share `workers`, so each framework is imported once."""
    from benchmark.deploy.bundle import writer
    from benchmark.execution import runner
    from benchmark.tuning import search

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(runner, "WorkerManager", lambda verbose: contextlib.nullcontext(workers))
    monkeypatch.setattr(search, "WorkerManager", lambda verbose: contextlib.nullcontext(workers))
    monkeypatch.setattr(writer, "WorkerManager", lambda: contextlib.nullcontext(workers))
    return tmp_path


@pytest.fixture
def run_benchmark(working_directory, onnx_dir):
    """`benchmark.run` with the shared artifact cache and, by default, one short round."""
    import benchmark

    def run_with_defaults(models, **options):
        defaults = {"sequence_lengths": [8], "test_times": 2, "num_threads": [1], "onnx_dir": onnx_dir}
        return benchmark.run(models=models, **defaults | options)

    return run_with_defaults


@pytest.fixture
def run_command(working_directory, capsys):
    """Run the CLI in this process, and return (exit code, stdout, stderr)."""
    from benchmark import cli

    def run_main(*arguments):
        capsys.readouterr()
        exit_code = cli.main([str(argument) for argument in arguments])
        return exit_code, *capsys.readouterr()

    return run_main


@pytest.fixture
def install_fake_engine(working_directory, plugin_directory):
    """Register a class of `tests.support.fake_engines` through an entry point, and return the engine's name."""
    with contextlib.ExitStack() as stack:

        def install_engine(class_name, name="fake", **overrides):
            module_name = f"plug_{name}"
            entry_points = {"benchmark.engines": {name: f"{module_name}:entry"}}
            source = FAKE_PLUGIN_SOURCE.format(class_name=class_name, overrides=overrides)
            stack.enter_context(
                install_distribution(plugin_directory, module_name, entry_points, {module_name: source})
            )
            return name

        yield install_engine
