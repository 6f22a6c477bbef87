"""The dynamic batcher, and the batch limits that it shares with a call on a list of rows."""

import concurrent.futures
import gc
import random
import subprocess
import sys
import threading

import pytest

from exporters.pipeline.batch_limits import BatchBudget, BatchLimits
from exporters.pipeline.batcher import (
    BatcherClosedError,
    BatcherOptions,
    DeadInstanceError,
    DynamicBatcher,
    QueueFullError,
)
from exporters.pipeline.instance import MAX_FAILED_HEALTH_CHECKS
from exporters.pipeline.request import RequestError
from exporters.pipeline.sampling import SamplingOptions
from exporters.pipeline.settings import PipelineOptions
from tests.support.batching import TIMEOUT_SECONDS, EchoSession, create_digit_pipeline, make_request
from tests.support.paths import ROOT

EXIT_SCRIPT = """
import os, pathlib, sys, time
from exporters.pipeline.batcher import BatcherClosedError, BatcherOptions, DynamicBatcher
from tests.support.batching import create_digit_pipeline, make_request

def run_slowly(inputs):
    time.sleep(0.2)
    print("finished the running batch", flush=True)
    return {"echo": inputs["input_ids"]}

batcher = DynamicBatcher(create_digit_pipeline(pathlib.Path(sys.argv[1])), [run_slowly], BatcherOptions())
if not os.fork():
    try:
        batcher.submit(make_request("1"))
    except BatcherClosedError as error:
        batcher.close()
        sys.exit(print(error))
os.wait()
futures = [batcher.submit(make_request("1")) for _ in range(1000)]
while not futures[0].running():
    time.sleep(0.001)
"""


@pytest.fixture
def pipeline(tmp_path):
    return create_digit_pipeline(tmp_path)


@pytest.fixture
def session():
    return EchoSession()


def serve_backlog(pipeline, session, texts, **options):
    """Queue `texts` behind a blocked instance, serve them, and return their futures."""
    with DynamicBatcher(pipeline, [session], BatcherOptions(**options)) as batcher:
        session.block_instance(batcher)
        futures = [batcher.submit(make_request(text)) for text in texts]
        session.gate.set()
    return futures


def get_texts(futures):
    return [future.result(TIMEOUT_SECONDS)["text"] for future in futures]


@pytest.mark.parametrize(
    ("lengths", "options", "expected"),
    [
        ([1, 5, 2, 3, 4], {"max_rows": 2}, [[1, 5], [2, 3], [4]]),
        ([20, 20, 20, 20], {"max_rows": 8, "max_tokens": 64}, [[20, 20, 20], [20]]),
        ([2, 30, 29, 2, 3], {"max_rows": 8, "max_tokens": 64}, [[2], [30, 29], [2, 3]]),
        ([2, 30, 29, 2, 3], {"max_rows": 8, "max_tokens": 64, "is_packed": True}, [[2, 30, 29, 2], [3]]),
        ([2, 40, 2], {"max_rows": 8, "max_tokens": 8, "is_packed": True}, [[2], [40], [2]]),
    ],
)
def test_batches_are_consecutive_requests_within_limits(pipeline, session, lengths, options, expected):
    texts = ["1" * length for length in lengths]
    assert get_texts(serve_backlog(pipeline, session, texts, **options)) == texts
    assert [list(map(len, batch)) for batch in session.batches[1:]] == expected


def test_model_that_allows_no_padding_gets_rows_of_equal_length(tmp_path, session):
    serve_backlog(create_digit_pipeline(tmp_path, allows_padding=False), session, ["12", "34", "5", "67"], max_rows=8)
    assert session.batches[1:] == [["12", "34"], ["5"], ["67"]]


def test_fixed_shape_graph_gets_its_shape_whatever_the_limits(tmp_path, session):
    pipeline = create_digit_pipeline(tmp_path, PipelineOptions(fixed_batch_size=2, fixed_length=6))
    texts = ["1", "23456", "7"]
    assert get_texts(serve_backlog(pipeline, session, texts, max_rows=8, max_tokens=4)) == texts
    assert session.batches[1:] == [["1", "23456"], ["7", "7"]]
    assert session.shape == (2, 6)


def test_token_limit_of_a_waveform_counts_frames():
    settings = {"task": "ctc", "allows_padding": False, "input_names": ["input_values"]}
    budget = BatchBudget(settings | {"encoder": {"samples_per_frame": 320}}, PipelineOptions(), BatchLimits(8, 100))
    assert [budget.try_add(16_000) for _ in range(3)] == [True, True, False]


def test_generation_requests_share_a_batch_only_with_equal_options(tmp_path):
    pipeline, calls, session = create_digit_pipeline(tmp_path, task="generation"), [], EchoSession()

    def generate_token_ids(decoder, requests, max_new_tokens, batch_size, sampling):
        calls.append((len(requests), max_new_tokens, sampling.temperature))
        return [[{"echo": decoder(pipeline.collate(request.windows))["echo"][0].copy()}] for request in requests]

    pipeline.task.generate_token_ids = generate_token_ids
    with DynamicBatcher(pipeline, [session], BatcherOptions(8, max_new_tokens=5)) as batcher:
        session.block_instance(batcher)
        for arguments in ((), (5,), (7,), (7, SamplingOptions(0.5)), (7, SamplingOptions(0.5))):
            batcher.submit(make_request("1"), *arguments)
        with pytest.raises(ValueError, match="max_new_tokens is 0"):
            batcher.submit(make_request("1"), 0)
        session.gate.set()
    assert calls[1:] == [(2, 5, 0), (1, 7, 0), (2, 7, 0.5)]


@pytest.mark.parametrize(
    ("bad_text", "error_type"),
    [("x", RequestError), ("9", IndexError), ("1 9 2 3", IndexError), ("88", ArithmeticError)],
)
def test_bad_request_fails_alone(pipeline, session, bad_text, error_type):
    first, bad, last = serve_backlog(pipeline, session, ["12", bad_text, "3 45"], max_rows=4)
    assert get_texts([first, last]) == ["12", "3 45"]
    assert isinstance(bad.exception(0), error_type)


def test_many_bad_requests_do_not_stop_the_instance(pipeline, session):
    *_, last = serve_backlog(pipeline, session, ["9"] * 20 + ["1"], max_rows=4)
    assert get_texts([last]) == ["1"]


def test_concurrent_clients_and_instances_give_each_request_its_response(pipeline):
    rng = random.Random(0)
    texts = [" ".join(str(rng.randrange(10**6)).replace("9", "1").replace("8", "2") for _ in range(rng.randint(1, 6)))
             for _ in range(400)]  # fmt: skip
    sessions = [EchoSession() for _ in range(3)]
    with (
        DynamicBatcher(pipeline, sessions, BatcherOptions(4, 64)) as batcher,
        concurrent.futures.ThreadPoolExecutor(4) as clients,
    ):
        assert get_texts(clients.map(batcher.submit, map(make_request, texts))) == texts
    responses = pipeline.run_encoded(sessions, pipeline.preprocess(map(make_request, texts)), BatchLimits(4, 64))
    assert responses == [{"text": text} for text in texts]


def test_list_runs_sorted_on_all_sessions_at_once(pipeline):
    barrier, batches = threading.Barrier(2, timeout=TIMEOUT_SECONDS), []

    def run_together(inputs):
        barrier.wait()
        batches.append(inputs["input_ids"].shape)
        return {"echo": inputs["input_ids"]}

    texts = ["1234", "1", "5678", "2", "3"]
    encoded_requests = pipeline.preprocess(map(make_request, texts))
    responses = pipeline.run_encoded([run_together] * 2, encoded_requests, BatchLimits(4, 8))
    assert responses == [{"text": text} for text in texts]
    assert sorted(batches) == [(2, 4), (3, 1)]


def test_list_raises_error_of_any_session(pipeline):
    encoded_requests = pipeline.preprocess(map(make_request, "1234567912"))
    with pytest.raises(IndexError, match="the model fails for 9"):
        pipeline.run_encoded([EchoSession(), EchoSession()], encoded_requests, BatchLimits())


def test_full_queue_rejects_until_a_request_is_cancelled(pipeline, session):
    with DynamicBatcher(pipeline, [session], BatcherOptions(4, max_queue_size=2)) as batcher:
        running = session.block_instance(batcher)
        cancelled, second = (batcher.submit(make_request(text)) for text in "12")
        with pytest.raises(QueueFullError, match=r"2 requests are waiting \(max_queue_size\)"):
            batcher.submit(make_request("3"))
        assert not running.cancel()
        assert cancelled.cancel()
        assert concurrent.futures.wait([cancelled], 0).done == {cancelled}
        third = batcher.submit(make_request("4"))
        session.gate.set()
    assert get_texts([second, third]) == ["2", "4"]
    assert session.batches == [["0"], ["2", "4"]]


def test_close_with_cancel_pending_finishes_only_the_running_batch(pipeline, session):
    batcher = DynamicBatcher(pipeline, [session], BatcherOptions())
    running, queued = session.block_instance(batcher), batcher.submit(make_request("1"))
    queued.add_done_callback(lambda _: session.gate.set())
    batcher.close(cancel_pending=True)
    assert get_texts([running]) == ["0"]
    assert queued.cancelled()
    with pytest.raises(BatcherClosedError, match="closed"):
        batcher.submit(make_request("1"))


def test_timing_accounts_for_the_latency(pipeline, session):
    timing = serve_backlog(pipeline, session, ["1", "2"], max_rows=2)[1].timing
    parts = [timing.queue_seconds, timing.preprocess_seconds, timing.model_seconds, timing.postprocess_seconds]
    assert min(parts) > 0
    assert sum(parts) == pytest.approx(timing.completion_time - timing.submit_time)
    assert timing.batch_rows == 2


def test_dead_instance_fails_its_batch_and_the_other_serves_the_queue(pipeline):
    sessions = [EchoSession(), EchoSession()]
    sessions[0].error = SystemExit("lost the device")
    for session in sessions:
        session.gate.clear()
    with DynamicBatcher(pipeline, sessions, BatcherOptions()) as batcher:
        futures = [batcher.submit(make_request(text)) for text in "1234"]
        for session in sessions:
            assert session.entered.acquire(timeout=TIMEOUT_SECONDS)
        for session in sessions:
            session.gate.set()
    [failed] = [future for future in futures if future.exception(0)]
    assert isinstance(failed.exception(), DeadInstanceError)
    assert len(sessions[1].batches) == 3


def test_session_that_keeps_failing_fails_every_future_and_then_submit(pipeline, session):
    with DynamicBatcher(pipeline, [session], BatcherOptions()) as batcher:
        batcher.submit(make_request("1")).result(TIMEOUT_SECONDS)
        futures = [session.block_instance(batcher), *(batcher.submit(make_request("1 2")) for _ in range(9))]
        session.error = OSError("lost the device")
        session.gate.set()
        error_types = [type(future.exception(TIMEOUT_SECONDS)) for future in futures]
        survived_count = MAX_FAILED_HEALTH_CHECKS - 1
        assert error_types == [OSError] * survived_count + [DeadInstanceError] * (10 - survived_count)
        with pytest.raises(BatcherClosedError, match=r"all instances are dead: .* OSError: lost the device"):
            batcher.submit(make_request("1"))


def test_blocked_or_failing_callback_does_not_stop_the_instance(pipeline, session):
    release, nested_texts = threading.Event(), []
    with DynamicBatcher(pipeline, [session], BatcherOptions()) as batcher:
        first = session.block_instance(batcher)
        first.add_done_callback(lambda _: sys.exit())
        first.add_done_callback(lambda _: nested_texts.extend(get_texts([batcher.submit(make_request("2"))])))
        first.add_done_callback(lambda _: (batcher.close(), release.set()))
        session.gate.set()
        assert release.wait(TIMEOUT_SECONDS)
    assert nested_texts == ["2"]


def test_garbage_collected_batcher_serves_its_queue_and_ends_its_threads(pipeline, session):
    previous_threads = set(threading.enumerate())
    batcher = DynamicBatcher(pipeline, [session], BatcherOptions())
    threads = set(threading.enumerate()) - previous_threads
    futures = [session.block_instance(batcher), batcher.submit(make_request("1"))]
    del batcher
    gc.collect()
    session.gate.set()
    assert get_texts(futures) == ["0", "1"]
    for thread in threads:
        thread.join(TIMEOUT_SECONDS)
    assert [thread.is_alive() for thread in threads] == [False, False]


def test_forked_child_gets_an_error_and_exit_cancels_the_queue(tmp_path):
    command = [sys.executable, "-W", "ignore", "-c", EXIT_SCRIPT, tmp_path]
    lines = subprocess.check_output(command, cwd=ROOT, text=True, timeout=TIMEOUT_SECONDS).splitlines()
    assert lines[0] == "the batcher's threads are in the parent process: create it after the fork"
    assert set(lines[1:]) == {"finished the running batch"}


@pytest.mark.parametrize("options", [{"max_rows": 0}, {"max_tokens": -1}, {"max_queue_size": 0}])
def test_invalid_option_is_named_in_the_error(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        BatcherOptions(**options)
