"""The redaction of passwords, tokens and keys in option values."""

import json
import pickle
import random
from dataclasses import dataclass

import pytest

import benchmark
from benchmark.core.config import Config
from benchmark.core.options import Options, option, serialize_combinations
from benchmark.core.redaction import (
    SECRETS_ENV_VAR,
    get_unredacted,
    redact_option,
    redact_secrets,
    redact_value,
    restore_secret,
)
from benchmark.engines.onnxruntime.providers import build_provider_list
from benchmark.grid.expand import expand_tasks_by_model
from benchmark.grid.options import build_sweep


@pytest.mark.parametrize(
    ("option_name", "value", "expected"),
    [
        ("triton_url", "https://me:pw@host:1/v2/models/m?sig=x", "https://***@host:1/v2/models/m?***"),
        ("triton_url", "token@host:1", "***@host:1"),
        ("triton_url", "http://host?mail=a@b&sig=x", "http://***"),
        ("provider_options", "a=1,apiKey=x y,z,b=2", "a=1,apiKey=***,b=2"),
        ("provider_options", "uri=https://me:p,w@host/a,azure.auth_key=x", "uri=https://***@host/a,azure.auth_key=***"),
        ("provider_options", "gpu_mem_limit=2147483648,cudnn_conv_algo_search=HEURISTIC,new_switch=True", None),
        ("triton_url", "https://host:1/team-a/triton/v2/models/Bert_3f9a", None),
        ("models", "me:pw@host/org/name", "***@host/org/name"),
        ("models", "hf_" + "a" * 34 + "@host/org/name", "***@host/org/name"),
        ("models", "C:/Users/me@home/model", None),
        ("models", "runs/12:30@best", None),
        ("models", "runs/key=1", None),
        ("provider_options", "trt_profile_min_shapes=input_ids:1x8,token_type_ids:1x8,cache_key=a,max_tokens=3", None),
    ],
)
def test_redact_value_masks_only_secrets(option_name, value, expected):
    """`expected` is None for a value that must be unchanged."""
    assert redact_value(option_name, value) == (expected or value)


@pytest.mark.parametrize("seed", range(5))
def test_random_password_is_redacted_and_recoverable(seed):
    rng = random.Random(seed)
    for _ in range(200):
        secret = "QQ".join("".join(rng.choices("@:/?#&,= %*'\\é1a", k=rng.randrange(4))) for _ in range(3))
        option_name, value = rng.choice(
            [
                ("triton_url", f"http://me:{secret}@host:1"),
                ("triton_url", f"me:{secret}@host:1/prefix"),
                ("cluster", f"wss://host:1?token={secret}"),
                ("provider_options", f"a=1,password={secret.replace('=', '')},b=2"),
            ]
        )
        redacted = pickle.loads(pickle.dumps(redact_option(option_name, value)))
        assert "QQ" not in f"{redacted} {redacted!r} {redact_secrets(f'cannot use {value}', redacted)}"
        assert get_unredacted(redacted) == value
        assert redact_value(option_name, str.__str__(redacted)) == redacted


def test_python_api_redacts_secret_in_frame_and_error():
    frame = benchmark.run(models="m", provider_options="token=CANARY", dry_run=True)
    assert b"CANARY" not in pickle.dumps(frame)
    with pytest.raises(benchmark.UsageError) as exception_info:
        benchmark.run(triton_url=["http://me:CANARY@host"])
    assert "CANARY" not in str(exception_info.value)


def test_provider_receives_secret_from_sweep_or_environment_variable(monkeypatch):
    provider = "AzureExecutionProvider"
    expected_options = {"a": "1", "auth_key": "CANARY"}
    sweep = build_sweep({"models": "m", "provider": provider, "provider_options": "a=1,auth_key=CANARY"})
    [task] = expand_tasks_by_model([sweep])["m"]
    assert build_provider_list(Config.from_dict(task.config.to_dict()))[0][1] == expected_options
    plan_config = Config("m", "onnxruntime", provider=provider, provider_options="a=1,auth_key=***")
    with pytest.raises(benchmark.UsageError, match=SECRETS_ENV_VAR):
        build_provider_list(plan_config)
    monkeypatch.setenv(SECRETS_ENV_VAR, "a=1,auth_key=CANARY")
    assert build_provider_list(plan_config)[0][1] == expected_options


@pytest.mark.parametrize(
    ("option_name", "template"),
    [
        ("provider_options", "a=1,api_keys={}"),
        ("provider_options", "connection_string=Server=db;Uid=me;{},device_id=1"),
        ("provider_options", "bearer={}"),
        ("provider_options", "endpoint=sqlserver://db;{}"),
        ("provider_options", "{}"),
        ("triton_url", "https://host:1/hooks/{}"),
    ],
)
def test_unknown_value_is_redacted_restorable_and_distinct_from_another(option_name, template, monkeypatch):
    value, other_value = template.format("CANARY1"), template.format("CANARY2")
    saved = str.__str__(redact_option(option_name, value))
    assert "CANARY" not in saved
    assert saved != redact_option(option_name, other_value)
    assert redact_value(option_name, saved) == saved
    assert "CANARY" not in redact_secrets(f"cannot use {value}", redact_option(option_name, value))
    monkeypatch.setenv(SECRETS_ENV_VAR, f"{other_value}\n{value}")
    assert get_unredacted(restore_secret(option_name, saved)) == value


@dataclass(frozen=True)
class ServiceOptions(Options):
    connection_string: tuple[str, ...] = option("service", str, (), "undeclared")
    region: str = option("service", str, "north", "undeclared, with a default")
    kernel: str = option("service", str, "a", "declared public", is_public=True)
    mode: str = option("service", str, "slow", "has choices", choices=("slow", "fast"))


def test_plugin_string_option_is_saved_in_clear_only_if_declared_harmless(monkeypatch):
    secrets = ["postgres://me:CANARY1@db", "Server=db;CANARY2"]
    options = ServiceOptions(tuple(secrets), "".join("north"), "winograd", "fast")
    configs = [
        Config("m", "service", engine_options=options_json) for options_json in serialize_combinations([options])
    ]
    assert [config.option("connection_string") for config in configs] == secrets
    assert configs[0].id != configs[1].id
    assert "CANARY" not in configs[0].redact_secrets(f"cannot connect to {secrets[0]}")
    saved_json = json.dumps([config.to_dict() for config in configs])
    assert "CANARY" not in saved_json

    stored_config = Config.from_dict(json.loads(saved_json)[0])
    assert [stored_config.option(name) for name in ("region", "kernel", "mode")] == ["north", "winograd", "fast"]
    with pytest.raises(benchmark.UsageError, match=SECRETS_ENV_VAR):
        stored_config.option("connection_string")
    monkeypatch.setenv(SECRETS_ENV_VAR, "\n".join(reversed(secrets)))
    assert stored_config.option("connection_string") == secrets[0]
    stored_value = json.loads(stored_config.engine_options)["connection_string"]
    assert ServiceOptions((stored_value,)).connection_string == (stored_value,)
