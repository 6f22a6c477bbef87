"""The candidates that `tune` generates for each stage."""

import pytest

from benchmark.analysis.limits import Limits
from benchmark.tuning import candidates
from benchmark.tuning.candidates import Candidate, CandidateGenerator, ServingLayout
from benchmark.tuning.request import TuneRequest
from tests.support.factories import make_row

ORT, OPENVINO = "onnxruntime", "openvino"


@pytest.fixture(autouse=True)
def _mock_8_cores(monkeypatch):
    monkeypatch.setattr(candidates, "count_usable_cores", lambda: 8)


def make_generator(limits=None, **options):
    return CandidateGenerator(TuneRequest.from_options({"models": "m"} | options, limits or Limits(), 60, ""))


def test_layouts_use_all_cores_for_throughput_and_halve_threads_for_latency():
    assert make_generator().layouts == [ServingLayout(8, 1, 1), ServingLayout(4, 1, 1), ServingLayout(2, 1, 1)]
    layouts = make_generator(Limits(objective="throughput")).layouts
    assert {layout[:2] for layout in layouts} == {(8, 1), (4, 2), (2, 4), (1, 8)}
    assert layouts[0] == ServingLayout(8, 1, 8)
    assert {layout.batch_size for layout in layouts} == {1, 8, 32}
    assert make_generator(num_threads=3, batch_sizes=2).layouts == [ServingLayout(3, 1, 2)]


def test_generator_prunes_dominated_rows_and_proposes_mixed_only_when_int8_is_too_inaccurate():
    fp32_row, bf16_row = make_row(ORT, 100), make_row(OPENVINO, 45, precision="bf16", relative_error=0.005)
    int8_rows = [
        make_row(engine, ms, precision="int8", relative_error=0.04) for engine, ms in ((ORT, 38), (OPENVINO, 30))
    ]
    rows = [fp32_row, make_row(OPENVINO, 105), bf16_row, *int8_rows]
    assert make_generator().get_mix_candidates(rows) == []
    assert make_generator().get_pareto_front(rows) == [int8_rows[1], bf16_row, fp32_row]
    assert {candidate[:2] for candidate in make_generator().get_layout_candidates(rows)} == {(OPENVINO, "int8")}
    assert make_generator(Limits(max_error=0.02)).get_mix_candidates(rows) == [
        Candidate(OPENVINO, "mixed", 0.02, ServingLayout(8, 1, 1)),
        *map(Candidate.from_row, (bf16_row, fp32_row)),
    ]

    dataset_columns = {"data": "d", "task_metric": "accuracy", "data_rows": 300, "relative_error": 0.04}
    low_score_row = make_row(ORT, 30, precision="int8", score_kept=0.97, **dataset_columns)
    mix_candidates = make_generator().get_mix_candidates([low_score_row])
    assert [candidate.target_error for candidate in mix_candidates] == [0.02, 0.01]


def test_generator_proposes_no_mix_when_int8_is_slower_than_an_accurate_precision():
    rows = [make_row(ORT, 40), make_row(ORT, 50, precision="int8", relative_error=0.1)]
    assert make_generator().get_mix_candidates(rows) == []


def test_latency_limit_replaces_sorted_batches_with_arrival_and_packed():
    def make_data_generator(**limits):
        return CandidateGenerator(TuneRequest({"data": "d"}, Limits(objective="throughput", **limits), 60, ""))

    assert {candidate.batching for candidate in make_data_generator().get_precision_candidates()} == {""}
    generator = make_data_generator(max_latency_ms=50)
    assert {candidate.batching for candidate in generator.get_precision_candidates()} == {"arrival"}
    layout_candidates = generator.get_layout_candidates([make_row(ORT, batching="arrival")])
    assert {candidate.batching for candidate in layout_candidates} == {"arrival", "packed"}
    assert generator.get_finalists([], [])[0].batching == "arrival"


def test_finalists_of_generation_also_speculate_at_batch_size_1():
    rows = [make_row(ORT, 100)]

    def get_draft_lengths(**options):
        finalists = make_generator(generate=8, **options).get_finalists(rows, [])
        return [(finalist.engine, finalist.speculative_tokens) for finalist in dict.fromkeys(finalists)]

    assert get_draft_lengths()[:3] == [(ORT, 0), (ORT, 15), ("torch", 0)]
    assert get_draft_lengths(speculative_tokens=[7, 3])[:3] == [(ORT, 3), (ORT, 7), ("torch", 0)]
    batched_candidate = Candidate(ORT, "fp32", 0.0, ServingLayout(8, 1, 8))
    assert make_generator(generate=8).expand_draft_lengths([batched_candidate]) == [batched_candidate]
