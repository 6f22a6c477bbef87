"""The references of generation: transformers' greedy `generate` on each request alone."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from exporters.models.model_wrapper import ModelWrapper
from exporters.parity.library_models import load_preprocessor, load_transformers_model
from exporters.parity.media_references import TranscriptionReference
from exporters.parity.reference import LibraryResult, ModelCall, Reference, copy_first_row
from exporters.parity.samples import TextSampler, get_long_token_count
from exporters.pipeline.request import Request, Response

NEW_TOKEN_COUNT = 4
GREEDY_OPTIONS = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_new_tokens": NEW_TOKEN_COUNT}


class PromptReference(Reference):
    def __init__(self, wrapper: ModelWrapper) -> None:
        self.model = load_transformers_model(wrapper)
        if getattr(self.model.config, "attn_logit_softcapping", None):
            self.model.set_attn_implementation("eager")  # The default, SDPA, ignores the soft cap.
        self.tokenizer = load_preprocessor(wrapper, transformers.AutoTokenizer)
        self.sampler = TextSampler(self.tokenizer)
        self.has_encoder, self.limit = self.model.config.is_encoder_decoder, wrapper.info.max_length

    def make_requests(self) -> dict[str, Request]:
        """An encoder's long prompt exceeds its limit. A decoder's fits, because `generate` does not truncate."""
        sampler = self.sampler
        long_token_count = get_long_token_count(self.model, self.limit, exceeds_limit=self.has_encoder)
        if not self.has_encoder:
            long_token_count = min(long_token_count, self.limit - 3 * NEW_TOKEN_COUNT)
        texts = sampler.make_short_texts() | {"a long text": sampler.make_text(max(1, long_token_count))}
        requests = {description: Request((text,), raw=True) for description, text in texts.items()}
        if self.tokenizer.chat_template:
            messages = [{"role": role, "content": sampler.make_text(2)} for role in ("user", "assistant", "user")]
            del requests["a short text"]
            requests["a sentence"] = Request((f" {sampler.make_text(5)}\n",))
            requests["a chat"] = Request(messages=tuple(messages))
        return {description: request for description, request in requests.items() if self._fits_model(request)}

    def _fits_model(self, request: Request) -> bool:
        return self.has_encoder or self._tokenize_request(request).shape[1] + NEW_TOKEN_COUNT <= self.limit

    def _tokenize_request(self, request: Request) -> torch.Tensor:
        options = {"return_tensors": "pt", "truncation": True, "max_length": self.limit}
        options = options if self.has_encoder else {"return_tensors": "pt"}
        if request.raw:
            return self.tokenizer(request.sources[0], **options)["input_ids"]
        messages = list(request.messages) or [{"role": "user", "content": request.sources[0]}]
        encoding = self.tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, **options)
        return encoding["input_ids"]

    def compute_response(self, request: Request) -> Response:
        input_ids = self._tokenize_request(request)
        result = self.model.generate(
            input_ids=input_ids,
            attention_mask=torch.ones_like(input_ids),
            tokenizer=self.tokenizer,
            return_dict_in_generate=True,
            **GREEDY_OPTIONS,
        )
        new_tokens = result.sequences[0, 1 if self.has_encoder else input_ids.shape[1] :]
        return {"text": self.tokenizer.decode(new_tokens, skip_special_tokens=True)}

    def run_request(self, request: Request) -> LibraryResult:
        with _record_steps(self.model) as steps:
            response = self.compute_response(request)
        prompt = ModelCall(copy_first_row({"input_ids": self._tokenize_request(request)}), {})
        return LibraryResult([prompt], response, tuple(steps))


class SpeechReference(TranscriptionReference):
    def __init__(self, wrapper: ModelWrapper, sample_directory: Path) -> None:
        super().__init__(wrapper, sample_directory)
        self.model.generation_config.return_timestamps = False
        self.has_whisper_tokenizer = isinstance(self.recognizer.tokenizer, transformers.WhisperTokenizer)

    def make_requests(self) -> dict[str, Request]:
        """Return one clip, because every window costs a full encoder pass. A long clip's last window is short."""
        if self.has_whisper_tokenizer:
            return {"a long clip": self.write_clip(1.07)}
        return {"a short clip": self.write_clip(0.13)}

    def run_request(self, request: Request) -> LibraryResult:
        """The library's pipeline cannot decode with another tokenizer than Whisper's, so no text is then expected."""
        options = dict(GREEDY_OPTIONS)
        if self.model.config.model_type == "whisper":  # After a timestamp token it would decode the window again.
            options["force_unique_generate_call"] = True
        name, window_seconds = self.model.main_input_name, self.window_samples / self.extractor.sampling_rate
        windows = self.recognizer.preprocess(self.read_samples(request), chunk_length_s=window_seconds)
        window_inputs, response = [{name: window[name]} for window in windows], {}
        with _record_steps(self.model) as steps:
            if self.has_whisper_tokenizer:
                response["text"] = self.compute_response(request, generate_kwargs=options)["text"].strip()
            else:
                self.model.generate(**window_inputs[0], **options)
        calls = [ModelCall(copy_first_row(inputs), {}) for inputs in window_inputs]
        return LibraryResult(calls, response, tuple(steps))


@contextlib.contextmanager
def _record_steps(model: Any) -> Iterator[list[ModelCall]]:
    steps: list[ModelCall] = []

    def record_step(_: Any, __: Any, keywords: dict[str, Any], outputs: Any) -> None:
        tokens = keywords["decoder_input_ids" if model.config.is_encoder_decoder else "input_ids"]
        steps.append(ModelCall(copy_first_row({"tokens": tokens}), copy_first_row({"logits": outputs.logits[:, -1]})))

    with model.register_forward_hook(record_step, with_kwargs=True):
        yield steps
