"""`--cluster` with a real Dask scheduler and real workers, all on loopback."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import pytest

import benchmark
from tests.support.records import read_events
from tests.support.system_resources import reserve_closed_port
from tests.support.waiting import wait_for_result

distributed = pytest.importorskip("distributed")
LOOPBACK_FLAGS = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def start_module(working_directory):
    """A function that starts `python -m` with its arguments. The processes are killed at teardown."""
    with contextlib.ExitStack() as stack:

        def start_process(*arguments, cwd=working_directory):
            cwd.mkdir(exist_ok=True)
            command = [sys.executable, "-m", *map(str, arguments)]
            environment = os.environ | {"TMPDIR": str(working_directory)}
            process = stack.enter_context(subprocess.Popen(command, cwd=cwd, env=environment))
            stack.callback(process.kill)
            return process

        yield start_process


@pytest.fixture
def cluster(start_module, working_directory):
    """A client, and the processes of two Dask workers by address. Each worker has a separate working directory."""
    scheduler_file = working_directory / "scheduler.json"
    scheduler = start_module(
        "distributed.cli.dask_scheduler", *LOOPBACK_FLAGS, "--port", 0, "--scheduler-file", scheduler_file
    )
    scheduler_json = wait_for_result(lambda: scheduler_file.exists() and scheduler_file.read_text(), scheduler)
    address = json.loads(scheduler_json)["address"]
    arguments = ("distributed.cli.dask_worker", address, *LOOPBACK_FLAGS, "--no-nanny", "--nthreads", 2)
    processes = [start_module(*arguments, cwd=working_directory / name) for name in "ab"]
    process_by_pid = {process.pid: process for process in processes}
    with distributed.Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
        yield client, {worker_address: process_by_pid[pid] for worker_address, pid in client.run(os.getpid).items()}


@pytest.fixture
def start_sweep(start_module, cluster, working_directory, get_tiny_model, onnx_dir):
    """A function that starts two models of three cells each on the cluster. It returns the process and record path."""
    client, _ = cluster

    def start_run():
        models = [get_tiny_model("bert"), get_tiny_model("distilbert")]
        grid_flags = ["-m", *models, "-e", "torch", "-s", 4, 8, 16, "--rounds", 2]
        run_flags = ["--cluster", client.scheduler.address, "--onnx_dir", onnx_dir, "--record", "run.jsonl"]
        return start_module("benchmark", *grid_flags, *run_flags), working_directory / "run.jsonl"

    return start_run


@pytest.fixture
def closed_port(monkeypatch):
    """A loopback port without a scheduler. The connection timeout is shortened."""
    monkeypatch.setattr("benchmark.execution.cluster.dispatch.CONNECT_TIMEOUT_SECONDS", 0.2)
    with reserve_closed_port() as port:
        yield port


def list_busy_workers(client):
    """Return the worker address of each task in progress."""
    return [worker_address for worker_address, keys in client.processing().items() for _ in keys]


def assert_sweep_complete(frame):
    assert frame.status.tolist() == ["ok"] * 6
    assert frame.rounds.tolist() == [2] * 6
    assert frame.groupby(["model_name", "sequence_length"]).ngroups == 6


@pytest.mark.slow
def test_killed_dask_worker_loses_no_cell(cluster, start_sweep):
    client, process_by_address = cluster
    process, record_path = start_sweep()
    wait_for_result(lambda: read_events(record_path, "round"), process)
    [busy_address] = list_busy_workers(client)  # Two workers of two threads each share one host, so one task runs.
    process_by_address[busy_address].kill()
    assert process.wait(300) == 0
    assert len(read_events(record_path, "restart")) == 1
    frame = benchmark.load(record_path)
    assert_sweep_complete(frame)
    assert set(frame.host) == {socket.gethostname()}


@pytest.mark.slow
def test_resume_continues_killed_cluster_run(start_sweep, run_command):
    process, record_path = start_sweep()
    wait_for_result(lambda: len(read_events(record_path, "round")) > 6, process)
    process.kill()
    process.wait()
    rounds_before = read_events(record_path, "round")
    assert run_command("--resume", record_path)[0] == 0
    rounds_after = read_events(record_path, "round")
    assert rounds_after[: len(rounds_before)] == rounds_before
    assert len(rounds_after) == 12
    assert_sweep_complete(benchmark.load(record_path))


@pytest.mark.slow
@pytest.mark.parametrize(("hostname", "expected_status"), [(socket.gethostname(), "ok"), ("unavailable", "failed")])
def test_resume_retries_failed_cell_on_its_host_and_preserves_finished_cells(
    start_sweep, run_command, hostname, expected_status
):
    process, record_path = start_sweep()
    assert process.wait(300) == 0
    frame_before = benchmark.load(record_path)
    last_round = read_events(record_path, "round")[-1]
    failure = {key: last_round[key] for key in ("config", "shape", "time")} | {"status": "failed", "reason": "a crash"}
    content = record_path.read_text().replace(f'"host":"{socket.gethostname()}"', f'"host":"{hostname}"')
    content = content.replace(f'"name":"{socket.gethostname()}"', f'"name":"{hostname}"')
    record_path.write_text(content + json.dumps(failure | {"type": "status"}) + "\n")
    run_command("--resume", record_path)
    frame_after = benchmark.load(record_path)
    assert frame_after.status.tolist() == ["ok"] * 5 + [expected_status]
    assert frame_after.round_medians_ms[:5].tolist() == frame_before.round_medians_ms[:5].tolist()


@pytest.mark.slow
def test_two_hosts_measure_one_model_each(cluster, start_sweep):
    def simulate_separate_host():
        import pathlib
        import tempfile

        from benchmark.execution.cluster import worker

        tempfile.tempdir = str(pathlib.Path.cwd())
        worker.BOOT_ID_PATH = pathlib.Path("boot_id")
        worker.BOOT_ID_PATH.write_text(tempfile.tempdir)

    client, _ = cluster
    client.run(simulate_separate_host)
    process, record_path = start_sweep()
    wait_for_result(lambda: len(list_busy_workers(client)) == 2, process)
    assert process.wait(300) == 0
    frame = benchmark.load(record_path)
    assert_sweep_complete(frame)
    assert frame.host.nunique() == 2
    assert frame.groupby(["model_name", "host"]).ngroups == 2


@pytest.mark.slow
def test_cluster_run_exits_2_when_no_worker_has_provider(cluster, run_command, get_tiny_model):
    client, _ = cluster
    flags = ["--provider", "coreml" if sys.platform != "darwin" else "dml", "--cluster", client.scheduler.address]
    exit_code, _, stderr = run_command("-m", get_tiny_model("bert"), *flags)
    assert exit_code == 2
    assert "no worker can run this sweep" in stderr


def test_cluster_run_exits_2_when_scheduler_is_unreachable(run_command, closed_port):
    exit_code, _, stderr = run_command("--cluster", f"tcp://127.0.0.1:{closed_port}")
    assert exit_code == 2
    assert "no Dask scheduler responds" in stderr


@pytest.mark.parametrize(
    ("scheme", "expected_message"), [("tcp", "accepts credentials only"), ("ws", "no Dask scheduler responds")]
)
def test_error_message_redacts_credentials_in_cluster_address(run_command, closed_port, scheme, expected_message):
    exit_code, _, stderr = run_command("--cluster", f"{scheme}://name:SECRET@127.0.0.1:{closed_port}")
    assert exit_code == 2
    assert expected_message in stderr
    assert "SECRET" not in stderr


def test_dask_thread_and_malloc_variables_are_removed_for_engines(monkeypatch):
    from benchmark.execution.cluster.worker import _remove_dask_variables

    for name, value in {"OMP_NUM_THREADS": "1", "MALLOC_TRIM_THRESHOLD_": "65536", "MKL_NUM_THREADS": "7"}.items():
        monkeypatch.setenv(name, value)
    with _remove_dask_variables():
        assert "OMP_NUM_THREADS" not in os.environ
        assert "MALLOC_TRIM_THRESHOLD_" not in os.environ
        assert os.environ["MKL_NUM_THREADS"] == "7"
    assert os.environ["OMP_NUM_THREADS"] == "1"
