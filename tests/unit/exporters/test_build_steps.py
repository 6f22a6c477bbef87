"""The name of a build step, which is the cache key of its artifact."""

import importlib
from dataclasses import replace

from exporters.cache import versions
from exporters.data.built_in import CALIBRATION
from exporters.onnx.steps import graph_steps
from exporters.spec import GraphSpec, HostCpu, ModelSpec
from exporters.steps import from_model

MODEL_SPEC = ModelSpec("org/name", "directory", "revision")


def get_step_name(model_spec=MODEL_SPEC, graph_spec=None):
    return graph_steps(model_spec, graph_spec or GraphSpec(), CALIBRATION)[-1].name


def test_step_name_changes_with_every_option_that_affects_graph(monkeypatch):
    model_overrides = [
        {"identity": "x"},
        {"layers": 2},
        {"model_class": "AutoModelForMaskedLM"},
        {"random_weights": True},
        {"input_count": 2},
        {"component": "encoder"},
        {},
    ]
    graph_overrides = [
        {"source": "tf"},
        {"target": "cuda"},
        {"optimizer": "by_ort"},
        {"optimizer": "no_opt"},
        {"switches": ("disable_gelu",)},
        {"precision": "fp16"},
        {"precision": "int8"},
        {"precision": "int8", "recipe": "per_tensor"},
        {"precision": "int8", "host": HostCpu("name", ("avx2",), 2)},
    ]
    names = [get_step_name(replace(MODEL_SPEC, **overrides)) for overrides in model_overrides]
    names += [get_step_name(graph_spec=GraphSpec(**overrides)) for overrides in graph_overrides]
    monkeypatch.setattr(versions, "get_library_version", lambda library: "99")
    names.append(get_step_name())
    assert len(set(names)) == len(names)

    int8_name = get_step_name(replace(MODEL_SPEC, layers=2), GraphSpec(precision="int8"))
    assert int8_name.startswith("2layers_i1_fused_cpu_int8_")


def test_plugin_step_name_changes_with_builder_source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    names = set()
    for source in ("first", "second"):
        (tmp_path / "plugin_builder.py").write_text(source)
        importlib.invalidate_caches()
        versions.hash_module_source.cache_clear()
        names.add(from_model(MODEL_SPEC, "plugin", "plugin_builder:build").name)
    assert len(names) == 2
