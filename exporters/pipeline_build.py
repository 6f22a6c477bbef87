"""The builder of a model's pipeline directory."""

from dataclasses import replace
from pathlib import Path

from exporters.cache.metadata import PipelineMetadata
from exporters.models.heads import count_tokenizer_inputs
from exporters.models.loading import load_model, load_shared_model, release_shared_model
from exporters.models.pipeline_export import write_pipeline
from exporters.parity.check import check_parity
from exporters.pipeline.pipeline import Pipeline
from exporters.spec import DECODE, ModelSpec


def build_pipeline(output_directory: Path, spec: ModelSpec, generates: bool) -> PipelineMetadata:
    """Write and check the pipeline. It has every input that the tokenizer gives, whatever `spec.input_count` is."""
    if spec.input_count < load_shared_model(spec).info.max_inputs:
        spec = replace(spec, input_count=max(spec.input_count, count_tokenizer_inputs(spec)))
    settings = write_pipeline(output_directory, load_shared_model(spec), generates)
    if generates:
        release_shared_model()
    wrapper = load_model(replace(spec, stage=DECODE)) if generates else load_shared_model(spec)
    check_parity(wrapper, Pipeline(output_directory))
    return {"task": settings["task"]}
