"""The environment variables that a worker receives, and those that a row records."""

import re
import shlex

import pytest

from benchmark.core.redaction import redact_value
from benchmark.execution.workers.environment_variables import format_recorded_variables, get_worker_environment


def test_recorded_variables_exclude_urls_and_unrelated_variables():
    environment = {"TORCHINDUCTOR_REDIS_URL": "redis://a:b@c", "TF_TOKEN_x": "y", "XLA_FLAGS": "--a --b", "HOME": "/"}
    assert format_recorded_variables(environment) == "XLA_FLAGS='--a --b'"


def test_control_environment_excludes_tuning_variables():
    environment = {"OMP_WAIT_POLICY": "passive", "LD_PRELOAD": "x.so", "OPENBLAS_NUM_THREADS": "1", "HOME": "/"}
    assert get_worker_environment(environment) == environment
    assert get_worker_environment(environment, keep_tuning=False) == {"HOME": "/"}


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("TORCHINDUCTOR_REMOTE_CACHE_TOKEN", "{}"),
        ("TORCHINDUCTOR_REMOTE_CACHE", "redis://me:{}@host"),
        ("MKL_LICENSE", "it's {} x"),
        ("XLA_FLAGS", "--xla_dump_to=https://me:{}@host"),
    ],
)
def test_variable_that_is_not_known_to_be_harmless_is_recorded_as_digest(name, template):
    recorded = format_recorded_variables({name: template.format("987654")})
    assert re.fullmatch(rf"{name}=\*\*\*[0-9a-f]{{6}}", recorded)
    assert recorded != format_recorded_variables({name: template.format("987655")})
    stored_in_clear = f"KMP_BLOCKTIME=0 {name}={shlex.quote(template.format('987654'))}"
    assert redact_value("variables", stored_in_clear) == f"KMP_BLOCKTIME=0 {recorded}"
    assert redact_value("variables", recorded) == recorded


def test_tuning_variables_are_recorded_in_clear():
    expected = "GOMP_SPINCOUNT=300000 LD_PRELOAD=/lib/libjemalloc.so.2 OMP_STACKSIZE=16M TORCHINDUCTOR_FREEZING=1"
    assert format_recorded_variables(dict(assignment.split("=") for assignment in expected.split())) == expected
