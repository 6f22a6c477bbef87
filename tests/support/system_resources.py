"""Helpers for the processes and loopback ports that a test owns."""

import contextlib
import socket

import psutil


def is_process_alive(process):
    return process.is_running() and process.status() != psutil.STATUS_ZOMBIE


@contextlib.contextmanager
def reserve_closed_port():
    """Yield a loopback port that is bound but not listening, so that a connection to it is refused."""
    with socket.socket() as reserved_socket:
        reserved_socket.bind(("127.0.0.1", 0))
        yield reserved_socket.getsockname()[1]
