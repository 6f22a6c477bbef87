"""SIGKILL, full disks, read-only directories and concurrent runs. Saved data survives, and errors name the cause."""

import contextlib
import os
import random
import resource
import shutil
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import pandas as pd
import psutil
import pytest

import benchmark
from benchmark.execution import core_locks
from benchmark.results import record, tables
from benchmark.results.aggregation import build_detail_rows
from benchmark.results.output_files import OutputFiles
from tests.support.paths import ROOT
from tests.support.records import read_events
from tests.support.waiting import wait_for_result

SAMPLE_DIRECTORY = ROOT / "csv" / "sample"
DETAIL_CSV = Path("saved/detail.csv")
OWNER_UID, OTHER_UID = 60001, 60002
KILL_AT_STEP_SCRIPT = """
import itertools, os, signal, sys
from benchmark.cli import main

step_counter = itertools.count()

def kill_at_step(event, arguments):
    is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if (is_write or event in ("os.rename", "os.remove", "os.chmod")) and "saved" in str(arguments[0]):
        if next(step_counter) == int(sys.argv[1]):
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_step)
sys.exit(main(sys.argv[2:]))
"""


@pytest.fixture
def run_flags(run_benchmark, get_tiny_model, onnx_dir):
    """The flags of a run of two cached cells, which appends to a detail CSV that already has two rows."""
    run_benchmark(get_tiny_model("bert"), sequence_lengths=[4, 8], detail_csv=str(DETAIL_CSV), output_dir="previous")
    grid_flags = ["-m", get_tiny_model("bert"), "-s", "4", "8", "-t", "2", "-n", "1", "--onnx_dir", onnx_dir]
    return [*grid_flags, "--output_dir", "saved", "-d", str(DETAIL_CSV)]


def run_in_subprocess(*arguments, prefix=(), **options):
    """Run the CLI under the wrapper command `prefix`. Return its exit code and its combined stdout and stderr."""
    command = [*prefix, sys.executable, "-m", "benchmark", *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)
    assert "Traceback" not in result.stdout
    return result.returncode, result.stdout


def get_size_limit_options(max_bytes):
    """Return subprocess options that limit the size of any written file to `max_bytes`."""
    # Under the limit, Python would write truncated bytecode files, which would break later tests.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    return {"env": environment, "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, max_bytes))}


def assert_run_recovers(run_command, run_flags):
    """Recover as a user would after a crash: resume the run if it wrote a record, and otherwise restart it."""
    record_paths = [path for path in Path("saved").glob("*.jsonl") if path.stat().st_size]
    assert run_command(*(["--resume", *record_paths] if record_paths else run_flags))[0] == 0
    for frame in (pd.read_csv(DETAIL_CSV), benchmark.load("saved")):
        assert frame[["sequence_length", "status", "test_times"]].values.tolist() == [[4, "ok", 2], [8, "ok", 2]] * 2


@pytest.mark.parametrize(
    "step", [step if step in (0, 5, 10, 15) else pytest.param(step, marks=pytest.mark.slow) for step in range(40)]
)
def test_sigkill_at_any_write_step_loses_no_data(run_command, run_flags, step):
    original_content = DETAIL_CSV.read_bytes()
    result = subprocess.run([sys.executable, "-c", KILL_AT_STEP_SCRIPT, str(step), *run_flags], capture_output=True)
    # The highest steps exceed the run's number of writes, so the run may finish.
    assert result.returncode in ((-9, 0) if step > 12 else (-9,))
    assert DETAIL_CSV.read_bytes().startswith(original_content)
    assert_run_recovers(run_command, run_flags)


@pytest.mark.parametrize("seed", [3, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (0, 1, 2, 4, 5))])
def test_sigkill_during_build_leaves_no_process_or_partial_artifact(run_command, run_flags, seed):
    run_flags = [*run_flags, "--onnx_dir", "partial_cache"]
    rng = random.Random(seed)
    stage, *later_stages = ["description", "reference", "export", "fused"][seed % 4 :]
    model_cache = Path(pd.read_csv(DETAIL_CSV).artifact[0]).parents[1]
    ignore_stages = shutil.ignore_patterns(*(f"*{name}*" for name in (stage, *later_stages)))
    shutil.copytree(model_cache, Path("partial_cache", model_cache.name), ignore=ignore_stages)
    with subprocess.Popen([sys.executable, "-m", "benchmark", *run_flags]) as process:
        wait_for_result(lambda: any(Path("partial_cache").glob(f"*/*{stage}*")), process)
        time.sleep(rng.random() / 10)
        descendants = psutil.Process(process.pid).children(recursive=True)
        for target in [process, *rng.sample(descendants, rng.randrange(len(descendants)))]:
            with contextlib.suppress(psutil.NoSuchProcess):
                target.kill()
    _, remaining_processes = psutil.wait_procs(descendants, timeout=60)
    assert [child for child in remaining_processes if child.status() != psutil.STATUS_ZOMBIE] == []
    assert_run_recovers(run_command, run_flags)


@pytest.mark.parametrize("max_bytes", [100, 2000, 4000])
def test_full_disk_stops_run_and_preserves_saved_data(run_command, run_flags, max_bytes):
    original_content = DETAIL_CSV.read_bytes()
    exit_code, output = run_in_subprocess(*run_flags, **get_size_limit_options(max_bytes))
    assert exit_code == 1
    assert "error: cannot write saved/" in output
    assert DETAIL_CSV.read_bytes().startswith(original_content)
    assert all(path.stat().st_size for path in Path("saved").glob("*.*") if path.is_file())
    assert_run_recovers(run_command, run_flags)


@pytest.mark.parametrize(
    ("subcommand", "flag", "filename"), [("report", "--html", "out.html"), ("recommend", "--plan", "out.yaml")]
)
def test_full_disk_preserves_previous_report_and_plan(run_command, subcommand, flag, filename):
    arguments = [subcommand, SAMPLE_DIRECTORY, flag, filename]
    assert run_command(*arguments)[0] == 0
    original_content = Path(filename).read_bytes()
    exit_code, output = run_in_subprocess(*arguments, **get_size_limit_options(1000))
    assert exit_code == 1
    assert f"error: cannot write {filename}" in output
    assert [path.name for path in Path().iterdir()] == [filename]
    assert Path(filename).read_bytes() == original_content


def get_read_only_prefix(directory):
    """Return a wrapper command that mounts `directory` read-only. Permissions alone would not restrict root."""
    prefix = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$0" "$0" && exec "$@"', str(directory)]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    return prefix


def test_read_only_directory_is_rejected_as_output_and_accepted_as_input(run_flags):
    prefix = get_read_only_prefix("previous")
    record_path = next(Path("previous").glob("*.jsonl"))
    for arguments in (
        [*run_flags, "--output_dir", "previous"],
        [*run_flags, "--onnx_dir", "previous"],
        ["--resume", record_path],
        ["report", "previous", "--html", "previous/page.html"],
    ):
        exit_code, output = run_in_subprocess(*arguments, prefix=prefix)
        assert exit_code == 2
        assert output.count("\n") == 1
        assert "in previous: Read-only file system" in output
    assert run_in_subprocess("recommend", "previous", prefix=prefix)[0] == 0


def test_load_plan_succeeds_with_read_only_cache(run_flags, onnx_dir):
    benchmark.recommend("previous", plan="plan.yaml")
    shutil.rmtree(Path(onnx_dir) / ".hashes")
    script = "import benchmark; print(len(benchmark.load_plan('plan.yaml').routes))"
    command = [*get_read_only_prefix(onnx_dir), sys.executable, "-c", script]
    assert subprocess.check_output(command, text=True) == "2\n"


def test_fifo_output_path_is_rejected_and_not_replaced(run_command, working_directory):
    os.mkfifo("pipe")
    for arguments in (["-d", "pipe"], ["report", SAMPLE_DIRECTORY, "--html", "pipe"]):
        exit_code, _, stderr = run_command(*arguments)
        assert exit_code == 2
        assert "not a regular file" in stderr
        assert (working_directory / "pipe").is_fifo()


def test_dry_run_exits_0_when_stdout_pipe_is_closed():
    command = [sys.executable, "-m", "benchmark", "--dry_run", "-s", *map(str, range(1, 3000))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b"8997 cells in 3 Configs\n"
        assert process.wait() == 0


def test_unencodable_character_is_escaped_on_ascii_terminal():
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    exit_code, output = run_in_subprocess("-m", "modèle", "-s", 8, "--dry_run", env=environment)
    assert exit_code == 0
    assert "mod\\xe8le" in output


def test_shape_exceeding_memory_fails_only_its_cell(run_benchmark, get_tiny_model):
    frame = run_benchmark(get_tiny_model("t5"), engines="torch", sequence_lengths=[8, 1_000_000])
    assert frame.status.tolist() == ["ok", "failed"]
    assert "memory: use a smaller batch" in frame.reason[1]


def test_concurrent_runs_are_serialized_and_append_to_one_csv(run_flags):
    with core_locks.lock_cores(pytest.fail, 1):
        command = [sys.executable, "-m", "benchmark", *run_flags]
        processes = [subprocess.Popen(command, stderr=subprocess.PIPE, text=True) for _ in range(2)]
        for process in processes:
            assert f"(process {os.getpid()} of" in process.stderr.readline()
        assert [record.may_have_rows(path) for path in Path("saved").glob("*.jsonl")] == [False, False]
    assert [process.communicate()[0] for process in processes] == [None, None]
    assert [process.returncode for process in processes] == [0, 0]
    assert pd.read_csv(DETAIL_CSV).groupby("run_id").size().tolist() == [2, 2, 2]


def test_run_times_out_and_names_suspended_lock_owner(run_command, monkeypatch):
    monkeypatch.setattr(core_locks, "POLL_INTERVAL_SECONDS", 0.01)
    script = (
        "from benchmark.execution.core_locks import lock_cores\nwith lock_cores(print, 1):\n print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as lock_owner:
        try:
            lock_owner.stdout.readline()
            lock_owner.send_signal(signal.SIGSTOP)
            exit_code, _, stderr = run_command("-m", "./absent", "--timeout", 0.2)
        finally:
            lock_owner.kill()
    last_line = stderr.splitlines()[-1]
    assert exit_code == 1
    assert "timed out after 0.2 s" in last_line
    assert f"process {lock_owner.pid} " in last_line
    assert "stopped" in last_line


def run_as_user(uid, function):
    """Call `function` in a child process with `uid` and umask 022. Return whether it returned without raising."""
    if not (child_pid := os.fork()):
        try:
            os.setgroups([])
            os.setgid(uid)
            os.setuid(uid)
            os.umask(0o022)
            function()
            os._exit(0)
        finally:
            traceback.print_exc()
            os._exit(1)
    return os.waitpid(child_pid, 0)[1] == 0


@pytest.fixture
def shared_directory():
    """A directory that other users can access, unlike pytest's temporary directories."""
    if os.getuid():
        pytest.skip("only root can switch to other users")
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        yield Path(directory)


@pytest.mark.parametrize("directory_mode", [0o777, 0o1777, 0o755])
@pytest.mark.parametrize("uids", [(OWNER_UID, OTHER_UID, OWNER_UID), (OWNER_UID, 0, OWNER_UID), (0, OWNER_UID)])
def test_csv_written_by_several_users_retains_owner_and_mode(shared_directory, directory_mode, uids):
    os.chown(shared_directory, OWNER_UID, OWNER_UID)
    shared_directory.chmod(directory_mode)
    filenames = ("run", "fusion.csv", "detail.csv", "summary.csv")
    files = OutputFiles("stamp", *(shared_directory / name for name in filenames))
    for path in (files.record, *files.get_csv_paths().values()):
        path.touch()
        path.chmod(0o666)
        os.chown(path, OWNER_UID, OWNER_UID)
    run_state = record.read_run_state(next(SAMPLE_DIRECTORY.glob("*.jsonl")))
    row_count = len(build_detail_rows(run_state))
    # Create the lock directory as root.
    tables.write_tables(OutputFiles("stamp", *(shared_directory / name for name in "abcd")), run_state, [])

    def write_run():
        files.validate_paths()
        run_state.header["run_id"] = str(os.getpid())
        written_paths, error = tables.write_tables(files, run_state, build_detail_rows(run_state))
        assert error is None
        assert written_paths == [files.detail, files.summary, files.fusion]

    for uid in uids:
        assert run_as_user(uid, write_run), f"uid {uid} failed to write"
    assert pd.read_csv(files.detail).groupby("run_id").size().tolist() == [row_count] * len(uids)
    file_stat = files.detail.stat()
    assert file_stat.st_uid == OWNER_UID
    assert file_stat.st_gid == OWNER_UID
    assert file_stat.st_mode & 0o777 == 0o666
    assert not list(shared_directory.glob(".*.partial"))


def test_unwritable_csv_is_not_reported_as_written_and_other_files_are_saved(run_command, run_flags, monkeypatch):
    monkeypatch.setattr(OutputFiles, "validate_existing_csvs", lambda files: None)
    DETAIL_CSV.write_text("replaced during the run")
    exit_code, _, stderr = run_command(*run_flags)
    reported_paths = stderr.partition("Wrote")[2].partition("error:")[0].split()
    assert exit_code == 2
    assert sorted(reported_paths) == sorted(map(str, Path("saved").glob("benchmark_*")))
    assert len(reported_paths) == 3


@pytest.mark.parametrize("redirection", [">&-", ">&- 2>&- <&-", "2>&1 | head -1"])
def test_run_finishes_when_standard_streams_are_closed(run_flags, redirection):
    script = f'set -o pipefail; "$@" {redirection}'
    assert run_in_subprocess(*run_flags, prefix=["bash", "-c", script, "bash"])[0] == 0
    assert pd.read_csv(DETAIL_CSV).status.tolist() == ["ok"] * 4


def test_terminal_hangup_saves_finished_rounds(run_flags):
    master_fd, slave_fd = os.openpty()
    command = [sys.executable, "-m", "benchmark", *run_flags, "-t", "200", "--rounds", "100", "--record", "run.jsonl"]
    with subprocess.Popen(command, stdout=slave_fd, stderr=slave_fd) as process:
        # Once the second round is in the record, the first is guaranteed to be in the RunState.
        wait_for_result(lambda: read_events(Path("run.jsonl"), "round")[1:], process)
        os.close(master_fd)
        os.close(slave_fd)
        process.send_signal(signal.SIGHUP)
    assert process.returncode == 130
    assert pd.read_csv(DETAIL_CSV).run_id.nunique() == 2


def test_record_is_written_to_symlink_target_and_symlink_loop_exits_2(run_command, run_flags, working_directory):
    (working_directory / "latest").symlink_to("new/run.jsonl")
    assert run_command(*run_flags, "--record", "latest")[0] == 0
    assert len(benchmark.load("new/run.jsonl")) == 2
    (working_directory / "loop").symlink_to("loop")
    for flag in ("--record", "-d"):
        assert run_command(*run_flags, flag, "loop")[0] == 2, flag


def test_non_utf8_model_name_does_not_affect_other_models(run_flags, get_tiny_model):
    name = os.fsdecode(b"caf\xe9")
    shutil.copytree(get_tiny_model("bert"), name)
    run_in_subprocess(*run_flags, "-m", f"./{name}", get_tiny_model("bert"), "-r", f"{name}.csv")
    frame = pd.read_csv(DETAIL_CSV)
    assert len(frame) == 6
    assert frame.status.tolist()[-2:] == ["ok", "ok"]
    assert "is not UTF-8" in frame.reason[2]
    assert Path(f"{name}.csv").exists()
