"""The Triton engine, which calls a server over HTTP with NVIDIA's client. It times the complete request."""

import base64
import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import parse_qs, unquote, unquote_to_bytes, urlsplit

import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, triton_to_np_dtype

from benchmark.core.config import Config
from benchmark.core.errors import Unavailable, format_one_line
from benchmark.core.redaction import REDACTED, get_unredacted, redact_secrets, restore_secret
from benchmark.engines.base import Engine, Job
from benchmark.engines.onnxruntime.providers import CPU, CUDA, require_precision
from benchmark.engines.triton.repository import THREAD_COUNT_PARAMETER, get_served_model_name
from exporters.spec import Arrays, Device, ModelError

METADATA_TIMEOUT_SECONDS = 10.0
"""The timeout for a connection, and for a metadata request about the server or its model."""
INFERENCE_TIMEOUT_SECONDS = 120.0


class TritonServer:
    """A Triton server at the URL `[http[s]://][NAME:PASSWORD@]HOST:PORT[/PREFIX][/v2/models/NAME][?QUERY]`."""

    def __init__(self, url: str) -> None:
        self.url = restore_secret("triton_url", url)
        unredacted_url = get_unredacted(self.url)
        try:
            url_parts = urlsplit(unredacted_url if "://" in unredacted_url else f"http://{unredacted_url}")
            is_valid = url_parts.scheme in ("http", "https") and url_parts.hostname and url_parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or "@" in url_parts.path + url_parts.query or url_parts.fragment:
            raise Unavailable("--triton_url takes http[s]://HOST:PORT, with any @ / ? # of a password percent-encoded")
        user_info, _, host_and_port = url_parts.netloc.rpartition("@")
        prefix, _, model_name = url_parts.path.rstrip("/").partition("/v2/models/")
        self.address = host_and_port + prefix
        self.host = host_and_port
        """For messages, which omit the prefix because it may contain a token."""
        self.model_name = unquote(model_name)
        self.uses_tls = url_parts.scheme == "https"
        self.credentials: dict[str, Any] = {}
        """Keyword arguments for each request."""
        if user_info:
            username, _, password = user_info.partition(":")
            token = base64.b64encode(unquote_to_bytes(f"{username}:{password}")).decode()
            self.credentials["headers"] = {"Authorization": f"Basic {token}"}
        if url_parts.query:
            self.credentials["query_params"] = parse_qs(url_parts.query, keep_blank_values=True)

    def create_client(self, timeout: float) -> Any:
        return triton.InferenceServerClient(
            self.address, ssl=self.uses_tls, connection_timeout=METADATA_TIMEOUT_SECONDS, network_timeout=timeout
        )

    @contextlib.contextmanager
    def translate_errors(self, timeout: float) -> Iterator[None]:
        """Convert any client exception to a `ModelError`, whose message becomes the row's reason."""
        try:
            yield
        except TimeoutError as error:
            raise ModelError(f"{self.host} timed out after {timeout:g} s: check the server's load") from error
        except OSError as error:
            remedy = "start the server, or correct --triton_url"
            raise ModelError(f"cannot reach {self.host} ({error}): {remedy}") from error
        except ModelError:
            raise
        except InferenceServerException as error:  # A response may quote the request, so suppress the traceback.
            raise ModelError(
                f"{self.host} responded with {format_one_line(self._redact_message(str(error)))}"
            ) from None
        except Exception as error:
            remedy = "set --triton_url to the server's HTTP port"
            cause = self._redact_message(repr(error))
            raise ModelError(f"{self.host} does not use Triton's protocol: {remedy} ({cause:.100})") from None

    def _redact_message(self, message: str) -> str:
        for header in self.credentials.get("headers", {}).values():
            message = message.replace(header.removeprefix("Basic "), REDACTED)
        return redact_secrets(message, self.url)

    def get_version(self) -> str:
        with self.translate_errors(METADATA_TIMEOUT_SECONDS), self.create_client(METADATA_TIMEOUT_SECONDS) as client:
            server_metadata = client.get_server_metadata(**self.credentials)
            return f"{server_metadata['name']} {server_metadata['version']}"


class Triton(Engine):
    @classmethod
    def check(cls, config: Config) -> None:
        """Validate the URL and the precision without contacting the server.

        An unreachable server then produces failed rows, and other engines still run.
        """
        if not TritonServer(config.triton_url).model_name:
            require_precision(config, CUDA if config.device == Device.CUDA else CPU)

    @classmethod
    def get_server_version(cls, config: Config) -> str:
        return TritonServer(config.triton_url).get_version()

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        server = self.server = TritonServer(job.config.triton_url)
        self.model_name = server.model_name or get_served_model_name(job.config)
        self.version = server.get_version()
        with (
            server.translate_errors(METADATA_TIMEOUT_SECONDS),
            server.create_client(METADATA_TIMEOUT_SECONDS) as client,
        ):
            if not client.is_model_ready(self.model_name, **server.credentials):
                remedy = "serve what --triton_repository writes for the same flags, -n included"
                raise ModelError(f"{server.host} has no model {self.model_name} ready: {remedy}")
            metadata = client.get_model_metadata(self.model_name, **server.credentials)
            model_config = client.get_model_config(self.model_name, **server.credentials)
            self.input_types = {tensor["name"]: tensor["datatype"] for tensor in metadata["inputs"]}
            self._require_tensor_names(
                "outputs", list(job.output_names), [tensor["name"] for tensor in metadata["outputs"]]
            )
            self.backend = model_config.get("backend") or metadata["platform"]
            self.unconfirmed_columns = self._validate_model_config(model_config)
        self.client = server.create_client(INFERENCE_TIMEOUT_SECONDS)
        self.requested_outputs = [triton.InferRequestedOutput(name) for name in job.output_names]

    def _require_tensor_names(self, tensor_role: str, expected_names: list[str], actual_names: list[str]) -> None:
        if not set(expected_names) <= set(actual_names):
            mismatch = f"its {tensor_role} are {', '.join(actual_names)}, not {', '.join(expected_names)}"
            raise ModelError(f"{self.model_name} on {self.server.host} is a different model: {mismatch}")

    def _validate_model_config(self, model_config: dict[str, Any]) -> list[str]:
        """Raise `ModelError` if `model_config` contradicts the row's columns. Return the columns it cannot confirm."""
        instance_kinds = {group.get("kind") for group in model_config.get("instance_group", ())}
        device = {("KIND_CPU",): Device.CPU, ("KIND_GPU",): Device.CUDA}.get(tuple(instance_kinds))
        threads = int(model_config.get("parameters", {}).get(THREAD_COUNT_PARAMETER, {}).get("string_value", 0))
        if model_config.get("response_cache", {}).get("enable"):
            raise ModelError(f"{self.model_name} would answer repeated requests from its response_cache: turn that off")
        if device not in (None, self.config.device):
            raise ModelError(f"{self.model_name} is served on {device}: {'add' if device == 'cuda' else 'omit'} -g")
        if threads not in (0, self.config.threads):
            raise ModelError(f"{self.model_name} is served with {threads} threads: pass -n {threads}")
        confirmed = {"device": device, "threads": threads, "optimizer": not self.server.model_name}
        return [name for name in confirmed if not confirmed[name]]

    def bind(self, inputs: Arrays) -> None:
        self._require_tensor_names("inputs", list(inputs), list(self.input_types))
        self.inputs = []
        for name, value in inputs.items():
            tensor = triton.InferInput(name, list(value.shape), self.input_types[name])
            self.inputs.append(tensor.set_data_from_numpy(value.astype(triton_to_np_dtype(self.input_types[name]))))

    def run(self) -> None:
        with self.server.translate_errors(INFERENCE_TIMEOUT_SECONDS):
            self.result = self.client.infer(
                self.model_name, self.inputs, outputs=self.requested_outputs, **self.server.credentials
            )

    def outputs(self) -> list[Any]:
        return [self.result.as_numpy(name) for name in self.job.output_names]

    def facts(self) -> dict[str, Any]:
        notes = [
            f"HTTP round trip to {self.model_name} on {self.version}",
            "host, cpu, gpu and version are the client's",
        ]
        if self.unconfirmed_columns:
            notes.append(f"not confirmed by the server: {', '.join(self.unconfirmed_columns)}")
        return {"providers": f"triton:{self.backend}", "note": "; ".join(notes)}
