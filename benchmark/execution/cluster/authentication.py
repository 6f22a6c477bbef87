"""Rejection of a cluster on which anyone who can reach its scheduler could run code."""

import ipaddress

from benchmark.core.errors import UsageError

ENCRYPTED_SCHEMES = ("tls", "wss")


def require_authentication(address: str, require_encryption: bool | None) -> None:
    """Raise UsageError unless the scheduler at `address` uses TLS or is on this host's loopback interface.

    `require_encryption` is Dask's setting `distributed.comm.require-encryption`, whose default is None.
    """
    scheme, _, location = address.rpartition("://")
    if scheme not in ENCRYPTED_SCHEMES and require_encryption is not False and not _is_loopback(location):
        raise UsageError(
            f"--cluster {address} has no authentication: use tls:// as in docs/nightly.md, "
            "or on an isolated network set DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION=False"
        )


def _is_loopback(location: str) -> bool:
    host_and_port = location.rpartition("@")[2].partition("/")[0]
    host_name = (host_and_port.rpartition(":")[0] or host_and_port).strip("[]")
    try:
        return ipaddress.ip_address(host_name).is_loopback
    except ValueError:
        return host_name == "localhost"
