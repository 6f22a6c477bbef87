"""The stages of `tune --max_p99_ms` after the precisions.

Closed-loop calls on a few rows are cheap, and give each candidate a `QueueModel`. The models select the layout, the
batching and the rates to measure, and each run under load calibrates them. Only a measured rate is ever reported.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmark.analysis.capacity import LoadCurve
from benchmark.core.events import Activity
from benchmark.core.status import Status
from benchmark.core.sweep import HELD_OUT, SEARCH, TIMING_SAMPLE
from benchmark.results.row import Row
from benchmark.results.statistics import get_required_sample_count
from benchmark.tuning.candidates import Candidate, CandidateGenerator
from benchmark.tuning.queue_model import CapacityEstimate, QueueModel, RequestSample, ServiceCost
from benchmark.tuning.request import TuneRequest
from benchmark.tuning.stages import (
    BATCHING,
    CONFIRMATION,
    LAYOUTS,
    MIXES,
    RATES,
    StageResult,
    StageRunner,
    ignore_contention,
)
from exporters.data.batching import PACKED
from exporters.pipeline.batch_limits import BatchLimits, resolve_max_tokens
from exporters.spec import Device, Precision

SEARCH_BUDGET_SHARE = 0.55
"""Of `--budget`. The stages before the confirmation are interrupted after it."""
MIX_BUDGET_SHARE = 0.4
"""Of `--budget`. A mix is tried only if it is expected to be measured by then, since a build cannot be interrupted."""
MIX_FIXED_SECONDS, MIX_ROW_PASSES = 10, 2000
"""The time to build and score one mix: a constant, plus this many passes of one row."""
MAX_BATCHING_LAYOUTS, MAX_RATE_CANDIDATES = 2, 2
TIMED_BATCH_SIZES = {Device.CPU: 8, Device.CUDA: 32}
MAX_ROW_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
TOKEN_LIMIT_FACTORS = (0.5, 2, 4)
"""Of the device's default."""
MIN_GAIN = 1.02
"""A larger batch or another token limit must raise the simulated capacity by this factor."""
RANKING_REQUEST_COUNT, ESTIMATE_REQUEST_COUNT = 2000, 20_000
"""The simulated requests when candidates are compared, and when a rate to confirm is selected."""
RATE_STAGE_BUDGET_SHARE, MIN_RATE_STAGE_REQUESTS = 0.025, 60
"""The duration of each candidate's load in the stage `rates`, and its minimum request count."""

RATE_MARGIN = 0.95
"""The fraction of the estimated capacity that is confirmed. At the capacity itself, half of all runs would fail."""
MIN_FINAL_RATE, MAX_FINAL_RATE = 0.92, 1.02
"""A passed rate is final if it is between these fractions of the estimated capacity."""
STEP_DOWN, LATE_STEP_DOWN = 0.95, 0.85
"""The maximum ratio of the next rate to one that failed: within the budget, and after it."""
MAX_LOW_LOAD_RATIO = 1.5
"""If the model predicts that no rate passes, a failure within this factor of its lowest rate confirms that."""
WEIGHT_DECAY = 0.5
"""Each confirmation scales the weight of the earlier ones by this, since the host's speed drifts."""
MAX_CONFIRMATIONS, MAX_ROUNDS = 6, 3
SUFFICIENT_REQUESTS, MAX_REQUESTS = 2000, 30_000
FIRST_TIME_SHARE, RETRY_TIME_SHARE = 0.45, 0.6
"""Of the remaining time, for a confirmation that may need another after it."""
BUNDLE_SECONDS, WORKER_START_SECONDS, BUDGET_SHARE = 25, 2, 0.96


class ModeledCandidate(NamedTuple):
    candidate: Candidate
    model: QueueModel
    estimate: CapacityEstimate


class Confirmations(NamedTuple):
    rows: list[Row]
    stage_names: list[str]
    rate_cap: float
    """A rate above this passed by chance, according to the calibrated model. A lower one has passed too."""


def limit_mix_candidates(
    candidates: Sequence[Candidate], first_stage: StageResult, budget: float, runner: StageRunner
) -> list[Candidate]:
    """Return `candidates` without the mixes whose builds would take the time of the layout and batching stages."""
    mixes = [candidate for candidate in candidates if candidate.precision == Precision.MIXED]
    slowest_row_ms = max(statistics.fmean(samples) for samples in first_stage.samples_ms.values() if samples)
    mix_seconds = MIX_FIXED_SECONDS + MIX_ROW_PASSES * slowest_row_ms / 1000
    mix_count = max(0, int((MIX_BUDGET_SHARE * budget - runner.elapsed_seconds) / mix_seconds))
    if not mix_count and not runner.has_record(MIXES):
        runner.notify(Activity("note: int8 is not accurate enough, and --budget leaves no time to compare mixes"))
    return [candidate for candidate in candidates if candidate not in mixes[mix_count:]] if mix_count else []


class CapacitySearch:
    def __init__(
        self, request: TuneRequest, runner: StageRunner, generator: CandidateGenerator, precision_stage: StageResult
    ) -> None:
        assert request.limits.max_p99_ms
        self.request, self.runner, self.generator, self.precision_stage = request, runner, generator, precision_stage
        self.limits, self.max_p99_ms = request.effective_limits, request.limits.max_p99_ms
        self.front = generator.get_pareto_front(precision_stage.search_rows)
        self.config = self.front[0].config
        self.requests_by_part: dict[str, RequestSample] = {}

    def run_stages(self) -> Confirmations:
        best_rows = self.generator.get_competitive_rows(self.precision_stage.search_rows)
        ranked = self._model_stage(self.precision_stage, best_rows, SEARCH)
        layout_candidates = self.generator.get_layout_candidates(self.precision_stage.search_rows)
        if len(self.generator.draft_lengths) > 1 and 1 in self.request.options.get("batch_sizes", [1]):
            layout_candidates = self.generator.expand_draft_lengths(
                layout_candidates or map(Candidate.from_row, best_rows)
            )
        ranked = self._run_closed_loop(LAYOUTS, layout_candidates) or ranked
        ranked = self._run_closed_loop(BATCHING, self._get_batching_candidates(ranked)) or ranked
        winner = self._compare_under_load(ranked)
        self.runner.timeout_seconds = math.inf
        return self._confirm_finalists(winner)

    def _get_requests(self, data_part: str) -> RequestSample:
        if data_part not in self.requests_by_part:
            self.requests_by_part[data_part] = self.runner.read_requests(self.front[0], data_part)
        return self.requests_by_part[data_part]

    def _run_closed_loop(self, name: str, candidates: Sequence[Candidate]) -> list[ModeledCandidate]:
        stage = self.runner.run_stage(name, candidates, TIMING_SAMPLE, rounds=1, test_times=None)
        # These few rows cannot decide the accuracy, which the first stage and the confirmation do.
        rows = [row for row in stage.search_rows if row.is_timed]
        max_memory_mb = self.limits.max_memory_mb or math.inf
        rows = [row for row in rows if (row.device_memory_mb or 0) <= max_memory_mb] or rows
        return self._model_stage(stage, rows, TIMING_SAMPLE)

    def _model_stage(self, stage: StageResult, rows: Sequence[Row], data_part: str) -> list[ModeledCandidate]:
        """Return a candidate with its best batch limits for each of the `rows` at batch size 1, best first."""
        batch_rows = {Candidate.from_row(row).replace_batch_size(1): row for row in rows if row.shape.batch_size > 1}
        modeled_candidates = []
        for row in (row for row in rows if row.shape.batch_size == 1):
            candidate, lengths = Candidate.from_row(row), self._get_requests(data_part).lengths
            cost = ServiceCost.from_single_rows(stage.samples_ms[candidate], lengths)
            if candidate in batch_rows:
                cost = cost.fit_batches(batch_rows[candidate], lengths, row.control_ms)
            modeled_candidates.append(self._select_batch_limits(candidate, cost, can_batch=candidate in batch_rows))
        return _sort_by_estimate(modeled_candidates)

    def _select_batch_limits(self, candidate: Candidate, cost: ServiceCost, can_batch: bool) -> ModeledCandidate:
        """Select the batch size and the token limit by simulation. Without `can_batch`, take the first of each."""
        options = self.request.options
        row_counts = sorted(options.get("batch_sizes") or MAX_ROW_COUNTS)
        default_tokens = self._resolve_max_tokens(candidate)
        token_limits = options.get("max_batch_tokens") or [0, *(int(default_tokens * x) for x in TOKEN_LIMIT_FACTORS)]
        variants = [
            candidate.replace_batch_size(row_count)._replace(max_batch_tokens=token_limit)
            for token_limit, row_count in itertools.product(token_limits, row_counts)
        ]
        best, requests = self._model_candidate(variants[0], cost), self._get_requests(SEARCH)
        for variant in variants[1:] if can_batch and not best.estimate.excess_ms else ():
            required_rate = MIN_GAIN * best.estimate.rate
            # One simulation rules out most variants, whereas an estimate takes ten.
            if (
                self._build_model(variant, cost).compute_p99(requests, required_rate, RANKING_REQUEST_COUNT)
                <= self.max_p99_ms
            ):
                modeled = self._model_candidate(variant, cost)
                best = modeled if modeled.estimate.rate >= required_rate else best
        return best

    def _resolve_max_tokens(self, candidate: Candidate) -> int:
        threads, config = candidate.layout.threads, self.config
        return resolve_max_tokens(candidate.max_batch_tokens, config.device, threads, config.is_generation)

    def _build_model(self, candidate: Candidate, cost: ServiceCost) -> QueueModel:
        layout = candidate.layout
        batch_limits = BatchLimits(layout.batch_size, self._resolve_max_tokens(candidate), candidate.batching == PACKED)
        return QueueModel(cost, layout.instances, batch_limits)

    def _model_candidate(self, candidate: Candidate, cost: ServiceCost) -> ModeledCandidate:
        model = self._build_model(candidate, cost)
        estimate = model.estimate_capacity(self._get_requests(SEARCH), self.max_p99_ms, RANKING_REQUEST_COUNT)
        return ModeledCandidate(candidate, model, estimate)

    def _get_batching_candidates(self, ranked: Sequence[ModeledCandidate]) -> list[Candidate]:
        """Return the best candidates with each batching, at batch size 1 and at one larger size."""
        max_rows = max(self.request.options.get("batch_sizes") or MAX_ROW_COUNTS)
        if max_rows == 1:
            return []
        batch_size = min(max_rows, TIMED_BATCH_SIZES[Device.CUDA if self.generator.on_gpu else Device.CPU])
        candidates = [
            modeled.candidate._replace(batching=batching, max_batch_tokens=0).replace_batch_size(size)
            for modeled in _select_distinct_layouts(ranked, MAX_BATCHING_LAYOUTS)
            for batching in self.generator.batchings
            for size in (1, batch_size)
        ]
        if any(candidate.speculative_tokens for candidate in candidates):
            return self.generator.expand_draft_lengths(candidates)
        return candidates

    def _compare_under_load(self, ranked: Sequence[ModeledCandidate]) -> ModeledCandidate:
        """Run the best candidates briefly at their estimated capacity. Return the best one after calibration.

        A closed-loop call includes neither the pipeline nor the contention between the batcher's threads.
        """
        modeled_by_candidate = {
            modeled.candidate: modeled for modeled in _select_distinct_layouts(ranked, MAX_RATE_CANDIDATES)
        }
        rates = [_round_rate(RATE_MARGIN * modeled.estimate.rate) for modeled in modeled_by_candidate.values()]
        request_count = round(min(rates) * self.request.budget * RATE_STAGE_BUDGET_SHARE)
        request_count = min(max(request_count, MIN_RATE_STAGE_REQUESTS), MAX_REQUESTS)
        candidates = [candidate._replace(request_rate=rate) for candidate, rate in zip(modeled_by_candidate, rates)]
        stage_seconds = sum(request_count / rate + WORKER_START_SECONDS for rate in rates)
        if self.runner.elapsed_seconds + stage_seconds > self.runner.timeout_seconds:
            self.runner.timeout_seconds = 0  # An interrupted stage would take the confirmation's time for no result.
        stage = self.runner.run_stage(RATES, candidates, TIMING_SAMPLE, rounds=1, test_times=request_count)
        calibrated = []
        for row in filter(_has_load_result, stage.search_rows):
            if modeled := modeled_by_candidate.get(Candidate.from_row(row)._replace(request_rate=0.0)):
                factor = modeled.model.fit_time_factor(row, self._get_requests(TIMING_SAMPLE))
                calibrated.append(self._model_candidate(modeled.candidate, modeled.model.cost.scale_times(factor)))
        return (_sort_by_estimate(calibrated) or ranked)[0]

    def _confirm_finalists(self, winner: ModeledCandidate) -> Confirmations:
        """Confirm `winner`, or if it fails the limits on the held-out rows, the next more accurate precision."""
        stage_names = (CONFIRMATION if number == 1 else f"{CONFIRMATION}_{number}" for number in itertools.count(1))
        all_rows: list[Row] = []
        all_names: list[str] = []
        for finalist in (winner, *self._get_fallbacks(winner)):
            rows, names, rate_cap = self._confirm_candidate(finalist, stage_names)
            all_rows, all_names = all_rows + rows, all_names + names
            if not self._is_rejected(rows[-1]):
                break
        return Confirmations(all_rows, all_names, rate_cap)

    def _get_fallbacks(self, winner: ModeledCandidate) -> Iterable[ModeledCandidate]:
        """Yield the slower and more accurate precisions in the layout of `winner`."""
        search_rows = self.precision_stage.search_rows
        winner_row = next(row for row in search_rows if Candidate.from_row(row)[:3] == winner.candidate[:3])
        for row in self.front:
            if (row.relative_error or 0) < (winner_row.relative_error or 0):
                candidate = winner.candidate._replace(
                    precision=row.config.precision, target_error=row.config.target_error
                )
                if row.config.engine != candidate.engine:  # Only the first stage's batching is known to work on it.
                    candidate = candidate._replace(engine=row.config.engine, batching=row.config.batching)
                yield self._model_candidate(
                    candidate, winner.model.cost.scale_times(winner_row.throughput / row.throughput)
                )

    def _is_rejected(self, row: Row) -> bool:
        """Return whether `row` fails for a reason that no lower rate removes."""
        return not _has_load_result(ignore_contention(row)) or bool(self.limits.to_accuracy_limits().get_violation(row))

    def _confirm_candidate(self, finalist: ModeledCandidate, stage_names: Iterable[str]) -> Confirmations:
        """Measure one rate after another on the held-out rows, each selected by the model of all earlier ones."""
        requests = self._get_requests(HELD_OUT)
        curve, names = LoadCurve([], self.max_p99_ms), []
        rows: list[Row] = []
        log_factors: list[float] = []
        weights: list[float] = []
        estimate = finalist.model.estimate_capacity(requests, self.max_p99_ms, ESTIMATE_REQUEST_COUNT)
        for name in itertools.islice(stage_names, MAX_CONFIRMATIONS):
            seconds = self._get_load_seconds(finalist.model, requests)
            plan = self._plan_confirmation(curve, estimate, seconds)
            is_resumed = self.runner.has_record(name)
            if not plan and not is_resumed:
                break
            rate, request_count = plan or (0.0, 0)
            round_count = min(MAX_ROUNDS, request_count // get_required_sample_count(99))
            options = {"test_times": request_count, "rounds": self.request.options.get("rounds", round_count)}
            [row] = self.runner.run_stage(
                name, [finalist.candidate._replace(request_rate=rate)], HELD_OUT, **options
            ).rows
            rows.append(row)
            names.append(name)
            if row.status is Status.DISTURBED and is_resumed and not self._is_rejected(row):
                continue  # The host may be idle now.
            if row.status is Status.DISTURBED or self._is_rejected(row):
                break
            curve = LoadCurve(sorted(rows, key=lambda row: row.config.request_rate), self.max_p99_ms)
            log_factors.append(math.log(finalist.model.fit_time_factor(row, requests)))
            weights = [*(WEIGHT_DECAY * weight for weight in weights), row.test_times or get_required_sample_count(99)]
            model = finalist.model.scale_times(math.exp(statistics.fmean(log_factors, weights)))
            estimate = model.estimate_capacity(requests, self.max_p99_ms, ESTIMATE_REQUEST_COUNT)
        lowest_row = next(filter(lambda row: not self.limits.get_violation(row), curve.passed_rows), None)
        lowest_rate = lowest_row.config.request_rate if lowest_row else math.inf
        return Confirmations(rows, names, max(lowest_rate, MAX_FINAL_RATE * estimate.rate))

    def _get_load_seconds(self, model: QueueModel, requests: RequestSample) -> float:
        """Return how long the next confirmation can be under load, if the bundle is to be written within the budget."""
        scoring_seconds = sum(model.cost.get_batch_ms(1, length) for length in requests.lengths) / 1000
        reserved_seconds = (
            scoring_seconds + MAX_ROUNDS * WORKER_START_SECONDS + BUNDLE_SECONDS * bool(self.request.bundle)
        )
        return BUDGET_SHARE * self.request.budget - self.runner.elapsed_seconds - reserved_seconds

    def _plan_confirmation(
        self, curve: LoadCurve, estimate: CapacityEstimate, seconds: float
    ) -> tuple[float, int] | None:
        """Return the next rate and its request count, or None if the rates of `curve` are final."""
        min_requests, fixed_count = get_required_sample_count(99), self.request.options.get("test_times")
        violating_rates = [row.config.request_rate for row in curve.passed_rows if self.limits.get_violation(row)]
        failure_rate = min([curve.failure_rate, *violating_rates])
        rate = min(RATE_MARGIN * estimate.rate, STEP_DOWN * failure_rate)
        has_time = rate * seconds >= (fixed_count or min_requests)
        best_row = curve.find_best_row(self.limits, MAX_FINAL_RATE * estimate.rate)
        if best_row:
            is_close = best_row.config.request_rate >= MIN_FINAL_RATE / RATE_MARGIN * rate
            is_sufficient = fixed_count or (best_row.test_times or 0) >= min(SUFFICIENT_REQUESTS, rate * seconds)
            if not has_time or (is_close and is_sufficient):
                return None
            time_share = 1.0
        elif curve.find_best_row(self.limits):  # The rate that passed is above the estimate.
            if not has_time:
                return None
            time_share = 1.0
        elif estimate.excess_ms and (
            failure_rate <= estimate.rate * MAX_LOW_LOAD_RATIO or (curve.rows and not has_time)
        ):
            return None  # No rate is expected to pass, and a p99 at the lowest can take many minutes.
        else:
            rate = rate if has_time else min(rate, LATE_STEP_DOWN * failure_rate)
            time_share = 0 if estimate.excess_ms else RETRY_TIME_SHARE if curve.rows else FIRST_TIME_SHARE
        request_count = fixed_count or min(max(int(rate * seconds * time_share), min_requests), MAX_REQUESTS)
        return _round_rate(rate), request_count


def _has_load_result(row: Row) -> bool:
    return row.is_timed or row.status is Status.OVERLOADED


def _round_rate(rate: float) -> float:
    return float(f"{rate:.3g}")


def _sort_by_estimate(candidates: Iterable[ModeledCandidate]) -> list[ModeledCandidate]:
    return sorted(candidates, key=lambda modeled: modeled.estimate.sort_key)


def _select_distinct_layouts(ranked: Sequence[ModeledCandidate], count: int) -> list[ModeledCandidate]:
    """Return the best candidates of `count` distinct thread and instance counts, or the best if there are fewer."""
    best_by_layout = {modeled.candidate.layout[:2]: modeled for modeled in reversed(ranked)}
    return _sort_by_estimate(best_by_layout.values() if len(best_by_layout) >= count else ranked)[:count]
