"""Serve a text bundle over HTTP with FastAPI. Concurrent requests share batches, as `--request_rate` measured.

    pip install fastapi uvicorn -r out/requirements.txt
    BUNDLE_DIRECTORY=out uvicorn --app-dir examples serve_http:app
    curl http://127.0.0.1:8000/predict --json '{"row": "a fine film"}'

Run one uvicorn worker: the Predictor already has all the measured instances.
"""

import asyncio
import contextlib
import os
import queue
import runpy
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any, Literal

from fastapi import FastAPI, HTTPException
from fastapi.responses import JSONResponse
from pydantic import BaseModel


class PredictRequest(BaseModel):
    row: str | list[str] | list[dict[str, str]]
    """A text, a pair of texts, or chat messages."""
    role: Literal["", "query", "document"] = ""


@contextlib.asynccontextmanager
async def load_predictor(app: FastAPI) -> AsyncIterator[None]:
    bundle = runpy.run_path(str(Path(os.environ["BUNDLE_DIRECTORY"], "predict.py")))
    with bundle["Predictor"](max_queue_size=int(os.environ.get("MAX_QUEUE_SIZE", "256"))) as predictor:
        if predictor.pipeline.settings["modality"] != "text":  # Its rows are paths, which a client must not choose.
            raise RuntimeError("this example serves text models only: for images or audio, accept uploaded files")
        app.state.predictor = predictor
        yield


app = FastAPI(lifespan=load_predictor)


@app.post("/predict")
async def predict_row(request: PredictRequest) -> Any:
    try:
        result = await asyncio.wrap_future(app.state.predictor.submit(request.row, role=request.role))
    except queue.Full as error:
        raise HTTPException(503, str(error), headers={"Retry-After": "1"}) from error
    except ValueError as error:
        raise HTTPException(422, str(error)) from error
    return JSONResponse(result)  # A plain dictionary would first be converted again, value by value.
