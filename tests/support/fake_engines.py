"""Fake engines for `install_fake_engine`. Each subclasses the ONNX Runtime engine and changes one behavior."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

from benchmark.engines.onnxruntime.generator import OnnxGenerator
from benchmark.engines.onnxruntime.runtime import OnnxRuntime
from benchmark.measure import contention


class AsynchronousEngine(OnnxRuntime):
    """run() returns immediately; synchronize() blocks until 20 ms after it."""

    completion_time = 0.0

    def run(self):
        super().run()
        self.completion_time = time.perf_counter() + 0.02

    def synchronize(self):
        while (remaining_seconds := self.completion_time - time.perf_counter()) > 0:
            time.sleep(remaining_seconds)


class SwappedInputsEngine(OnnxRuntime):
    def bind(self, inputs):
        swapped = {"attention_mask": inputs["token_type_ids"], "token_type_ids": inputs["attention_mask"]}
        super().bind(inputs | swapped)


class IgnoredMaskEngine(OnnxRuntime):
    def bind(self, inputs):
        super().bind(inputs | {"attention_mask": inputs["attention_mask"] * 0 + 1})


class FaultInjectionEngine(OnnxRuntime):
    """Injects a fault by sequence length: 5 is SIGSEGV, 6 a hang, 7 SIGKILL and 9 MemoryError."""

    def run(self):
        match self.feed["input_ids"].shape[1]:
            case 5:
                os.kill(os.getpid(), signal.SIGSEGV)
            case 6:
                Path(self.job.scratch.parent / "hanging").write_text(str(os.getpid()))
                time.sleep(600)
            case 7:
                os.kill(os.getpid(), signal.SIGKILL)
            case 9:
                bytearray(1 << 60)
        super().run()


class FakeContentionEngine(OnnxRuntime):
    """Reports high contention for N measurements at sequence length N. At length 2, outputs also mismatch."""

    def bind(self, inputs):
        super().bind(inputs)
        self.length = inputs["input_ids"].shape[1]
        contention.measure_contention_since = self.get_fake_contention

    def get_fake_contention(self, _start):
        counter_file = self.job.scratch.parent / f"timings_{self.length}"
        with counter_file.open("a") as stream:
            stream.write(".")
        return 0.5 if counter_file.stat().st_size <= self.length else 0.01

    def outputs(self):
        return [output + 1 if self.length == 2 else output for output in super().outputs()]


class RealContentionEngine(OnnxRuntime):
    """Restores the contention measurement that no_contention/sitecustomize.py disables."""

    def bind(self, inputs):
        super().bind(inputs)
        contention.measure_contention_since = contention.unpatched_since


class EnvironmentReportingEngine(OnnxRuntime):
    """Reports its OpenMP and oneDNN environment variables and its CPU affinity in `note`."""

    def facts(self):
        names = sorted(name for name in os.environ if name.startswith(("OMP_", "GOMP_", "ONEDNN_")))
        return super().facts() | {"note": repr({"variables": names, "cores": sorted(os.sched_getaffinity(0))})}


class ProcessReportingEngine(OnnxRuntime):
    """Reports its PID, its imported frameworks and the count of the run's other unsuspended workers in `note`."""

    def facts(self):
        process = psutil.Process()
        fork_servers = [
            child for child in process.parent().parent().children() if "fork_server" in " ".join(child.cmdline())
        ]
        other_workers = [
            worker for fork_server in fork_servers for worker in fork_server.children() if worker != process
        ]
        running_workers = [worker for worker in other_workers if worker.status() != psutil.STATUS_STOPPED]
        imported = sorted({"torch", "transformers", "tensorflow"} & set(sys.modules))
        return super().facts() | {
            "note": repr({"pid": process.pid, "others": len(running_workers), "imported": imported})
        }


class InvalidFactsEngine(OnnxRuntime):
    """Returns an unknown, reserved or mistyped key from facts(), selected by sequence length."""

    def facts(self):
        invalid_facts = {5: {"watts": 3.0}, 6: {"relative_error": 0.0}, 7: {"status": "ok"}, 8: {"size_mb": "large"}}
        return super().facts() | invalid_facts.get(self.feed["input_ids"].shape[1], {"size_mb": np.float32(2)})


class CallLoggingEngine(OnnxRuntime):
    """Appends its PID and the count of other unsuspended workers to calls.log on each run() call."""

    def run(self):
        super().run()
        process = psutil.Process()
        running_workers = [
            worker
            for worker in process.parent().children()
            if worker != process and worker.status() != psutil.STATUS_STOPPED
        ]
        with (self.job.scratch.parent / "calls.log").open("a") as stream:
            print(process.pid, len(running_workers), file=stream)


class OutOfMemoryEngine(OnnxRuntime):
    """Raises MemoryError while another worker process exists."""

    def run(self):
        if len(psutil.Process().parent().children()) > 1:
            raise MemoryError
        super().run()


class ShiftedCacheGenerator(OnnxGenerator):
    """Writes each decoded token one KV cache position too low."""

    def advance(self, tokens, positions, lengths):
        offset = int(tokens.shape[1] == 1)
        return super().advance(tokens, positions - offset, lengths - offset)


class StaleCacheGenerator(OnnxGenerator):
    """Discards the prefill's KV cache writes, so decode steps read the previous contents."""

    def advance(self, tokens, positions, lengths):
        if tokens.shape[1] == 1:
            return super().advance(tokens, positions, lengths)
        initial_cache = {name: value.numpy().copy() for name, value in self.session.cache.items()}
        next_tokens = super().advance(tokens, positions, lengths)
        for name, value in self.session.cache.items():
            value.update_inplace(initial_cache[name])
        return next_tokens


class CachedPromptGenerator(OnnxGenerator):
    """Replaces every prompt with the initial one."""

    first_prompt = None

    def advance(self, tokens, positions, lengths):
        if tokens.shape[1] > 1:
            tokens = self.first_prompt = tokens if self.first_prompt is None else self.first_prompt
        return super().advance(tokens, positions, lengths)


class WrongTokenGenerator(OnnxGenerator):
    def advance(self, tokens, positions, lengths):
        return (super().advance(tokens, positions, lengths) + 1) % 100


class ReversedRowsEngine(OnnxRuntime):
    """Returns a batch's rows in reverse order, which is correct for a single row."""

    def outputs(self):
        return [output[::-1] for output in super().outputs()]


class SingleRowEngine(OnnxRuntime):
    def run(self):
        if len(self.feed["input_ids"]) > 1:
            raise RuntimeError("this engine takes one row")
        super().run()


class ThreadBoundEngine(OnnxRuntime):
    """Raises if it is called from another thread than its first, or with a new shape once it has run 30 times."""

    def __init__(self, job):
        super().__init__(job)
        self.thread_id, self.shapes, self.run_count = threading.get_ident(), set(), 0

    def run(self):
        assert threading.get_ident() == self.thread_id
        assert self.run_count < 30 or self.feed["input_ids"].shape in self.shapes
        self.shapes.add(self.feed["input_ids"].shape)
        self.run_count += 1
        super().run()
