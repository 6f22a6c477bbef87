"""`python -m perf.serving DIRECTORY FILE [PART ...] --peer_python PATH`. FILE is the development set of SST-2.

This environment needs `mlcommons-loadgen`. The peer's needs that, `sentence-transformers[onnx,openvino]` and
`datasets`. The parts `loadgen`, `throughput` and `capacity` use the bundles that `tune` leaves in DIRECTORY.
"""

import argparse
import itertools
import sys
from contextlib import closing
from pathlib import Path

from perf.serving import comparison, own_runs
from perf.serving.datasets import DATASET_NAMES, MODELS, ServingCase
from perf.serving.worker import ServiceClient

OWN_PARTS = {
    "packing": own_runs.compare_batchings,
    "tune_offline": own_runs.tune_offline_bundle,
    "tune": own_runs.tune_bundle,
    "loadgen": own_runs.check_loadgen,
}
PEER_PARTS = {"throughput": comparison.compare_throughput, "capacity": comparison.compare_capacity}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("sst2_path", type=Path)
    parser.add_argument("parts", nargs="*", default=["packing", "tune", "loadgen", *PEER_PARTS])
    parser.add_argument("--peer_python", type=Path, default=sys.executable)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--quick", action="store_true", help="restrict tune to ONNX Runtime in int8, on fewer rows")
    arguments = parser.parse_intermixed_args()
    directory = arguments.directory.resolve()
    directory.mkdir(parents=True, exist_ok=True)
    with closing(ServiceClient(arguments.peer_python.absolute(), directory / "peer.log")) as peer:
        for model_name, dataset_name in itertools.product(arguments.models, arguments.datasets):
            case = ServingCase(model_name, dataset_name, directory, arguments.sst2_path, arguments.quick)
            for part in arguments.parts:
                if part in OWN_PARTS:
                    OWN_PARTS[part](case)
                else:
                    PEER_PARTS[part](case, peer)


main()
