"""Export a checkpoint to the artifacts that inference engines load."""

import os
import sys

TELEMETRY_OPT_OUTS = {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
"""Workers inherit these. transformers and hf_xet use the variable of huggingface_hub."""

os.environ.update(TELEMETRY_OPT_OUTS)
# These two read their variable once, so they need their own switch if the host program imported them first.
if _hub_constants := sys.modules.get("huggingface_hub.constants"):
    vars(_hub_constants)["HF_HUB_DISABLE_TELEMETRY"] = True
if _onnxruntime := sys.modules.get("onnxruntime"):
    _onnxruntime.disable_telemetry_events()
