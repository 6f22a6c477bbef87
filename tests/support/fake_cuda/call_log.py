"""Parser for the fake CUDA call log. A line is a process ID, then `CAP` during a graph capture, then the call."""

from dataclasses import dataclass, field
from pathlib import Path

Call = list[str]
"""The tokens of one call, such as `["blas", "cublasGemmEx", "fp16"]`. The first token is the call type."""

STREAM_OPERATIONS = ("kernel", "blas", "memset", "memcpyasync", "memcpy2d")
"""The call types that enqueue work on a stream."""


@dataclass
class ProcessLog:
    """The CUDA calls of one process."""

    calls: list[Call] = field(default_factory=list)
    captures: list[list[Call]] = field(default_factory=list)
    """The stream operations of each captured CUDA graph."""

    def filter_calls(self, *call_types: str) -> list[Call]:
        return [call for call in self.calls if call[0] in call_types]

    @property
    def precisions(self) -> set[str]:
        """The precisions of the cuBLAS GEMM calls."""
        return {call[2] for call in self.filter_calls("blas") if len(call) > 2}

    def has_kernel_launch(self, name_substring: str) -> bool:
        return any(name_substring in call[1] for call in self.filter_calls("kernel"))


def read_call_log(log_path: Path) -> list[ProcessLog]:
    """Return one ProcessLog per process, ordered by first call."""
    processes_by_pid = {}
    for line in log_path.read_text().splitlines():
        pid, *call = line.split()
        process = processes_by_pid.setdefault(pid, ProcessLog())
        if call[0] == "begincapture":
            process.captures.append([])
        elif call[0] == "CAP":
            call = call[1:]
            if call[0] in STREAM_OPERATIONS:
                process.captures[-1].append(call)
        process.calls.append(call)
    return list(processes_by_pid.values())
