"""Write the processor files and the encoder settings of an image or audio model's pipeline."""

from pathlib import Path
from typing import Any

from exporters.error_messages import describe_load_error
from exporters.models.layout import has_tokenizer
from exporters.models.model_wrapper import ModelWrapper
from exporters.pipeline.audio_encoder import WAVEFORM_INPUT, AudioSettings
from exporters.pipeline.image_encoder import ImageSettings
from exporters.pipeline.media import load_processor
from exporters.spec import ModelError, ModelSpec, Unsupported

PROCESSOR_FILENAMES = ("preprocessor_config.json", "processor_config.json")
WAVEFORM_WINDOW_SECONDS = 30
PROBE_IMAGE_SIZES = ((96, 64), (64, 96))


def write_media_settings(output_directory: Path, wrapper: ModelWrapper) -> ImageSettings | AudioSettings:
    """Save the processor, and a CTC model's tokenizer. Return the value of `PipelineSettings["encoder"]`."""
    spec = wrapper.spec
    directory, is_ctc = Path(spec.directory), spec.model_class == "AutoModelForCTC"
    has_processor = any((directory / name).is_file() for name in PROCESSOR_FILENAMES)
    if not has_processor or (is_ctc and not has_tokenizer(directory)):
        hint = "name its checkpoint with --reference" if spec.graph else "save one in the model directory"
        raise ModelError(f"this requires the model's tokenizer or processor, and it has none: {hint}")
    if wrapper.info.modality == "vision":
        return _write_image_settings(output_directory, wrapper)
    if is_ctc:
        _load_checkpoint_processor("AutoTokenizer", spec).save_pretrained(output_directory)
    return _write_audio_settings(output_directory, wrapper)


def _write_image_settings(output_directory: Path, wrapper: ModelWrapper) -> ImageSettings:
    from PIL import Image

    processor = _load_checkpoint_processor("AutoImageProcessor", wrapper.spec)
    image_shape = wrapper.signature.sizes["pixel_values"]
    for size in PROBE_IMAGE_SIZES:
        image = Image.new("RGB" if image_shape[0] == 3 else "L", size)
        shape = processor(image, return_tensors="np")["pixel_values"][0].shape
        if shape != image_shape:
            raise Unsupported(
                f"this model's processor returns images of varying size, such as {shape[1:]}, "
                f"and only {image_shape[1:]} is measured"
            )
    processor.save_pretrained(output_directory)
    return {"image_shape": list(image_shape), "trust_remote_code": wrapper.spec.trust_remote_code}


def _write_audio_settings(output_directory: Path, wrapper: ModelWrapper) -> AudioSettings:
    extractor = _load_checkpoint_processor("AutoFeatureExtractor", wrapper.spec)
    min_samples = samples_per_frame = 1
    if WAVEFORM_INPUT in wrapper.input_names:
        min_samples = getattr(wrapper.config, "squeeze_factor", 1)  # SEW pools this many frames.
        for kernel, stride in reversed(wrapper.signature.convolutions):
            min_samples = (min_samples - 1) * stride + kernel
        samples_per_frame = getattr(wrapper.config, "inputs_to_logits_ratio", 1)
        frame_count = round(WAVEFORM_WINDOW_SECONDS * extractor.sampling_rate / samples_per_frame)
        window_samples = frame_count * samples_per_frame
    elif hasattr(extractor, "n_samples"):
        window_samples = int(extractor.n_samples)
    else:
        raise Unsupported(f"{type(extractor).__name__} has no n_samples, so the length of a window is unknown")
    extractor.save_pretrained(output_directory)
    return {
        "window_samples": window_samples,
        "min_samples": min_samples,
        "samples_per_frame": samples_per_frame,
        "trust_remote_code": wrapper.spec.trust_remote_code,
    }


def _load_checkpoint_processor(auto_class_name: str, spec: ModelSpec) -> Any:
    try:
        return load_processor(auto_class_name, spec.directory, spec.trust_remote_code)
    except Exception as error:
        raise ModelError(f"the processor of {spec.name} does not load: {describe_load_error(error)}") from error
