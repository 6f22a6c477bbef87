"""The check of a cluster's address, which precedes any connection."""

import pytest

from benchmark.core.errors import UsageError
from benchmark.execution.cluster.authentication import require_authentication


@pytest.mark.parametrize("address", ["tcp://head:8786", "head:8786", "ws://***@head:8786", "tcp://localhost.lan:8786"])
def test_plain_address_of_another_host_is_rejected_unless_encryption_is_turned_off(address):
    with pytest.raises(UsageError, match="has no authentication"):
        require_authentication(address, None)
    assert require_authentication(address, False) is None


@pytest.mark.parametrize("address", ["tls://head:8786", "tcp://127.0.0.1:8786", "localhost:8786", "tcp://[::1]:8786"])
def test_tls_or_loopback_address_is_accepted(address):
    assert require_authentication(address, None) is None
