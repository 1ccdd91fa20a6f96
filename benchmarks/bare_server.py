"""The baseline of the HTTP benchmark: a FastAPI route that only runs an ONNX session on prepared inputs.

It neither parses a body nor returns the outputs. Usage: `python bare_server.py MODEL.onnx ROWS.json THREAD_COUNT`.
A thread count of 0 selects onnxruntime's default.
"""

import json
import sys
from pathlib import Path

import onnxruntime
from fastapi import FastAPI, Response
from prometheus_client import generate_latest

from end2_lightning.serving.http_api.server import create_server, format_url, open_listener
from end2_lightning.serving.onnx_predictor import OnnxPredictor
from end2_lightning.utils import diagnostics


def main(model_path: Path, rows_path: Path, thread_count: int) -> None:
    """Serve `model_path` on a free loopback port. `POST /predict/N` runs it on the first N rows of `rows_path`."""
    predictor = OnnxPredictor.from_path(model_path, trust=False)
    rows = json.loads(rows_path.read_bytes())
    with diagnostics.suppress_findings():
        inputs = predictor.reader.encode_inputs(rows, "rows")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    session = onnxruntime.InferenceSession(model_path, options)
    app = FastAPI()

    def add_predict_route(row_count: int) -> None:
        feed = predictor.build_feed(inputs[:row_count])

        @app.post(f"/predict/{row_count}")
        async def predict() -> Response:
            session.run(None, feed)
            return Response()

    add_predict_route(1)
    add_predict_route(len(rows))

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest())

    listener = open_listener("127.0.0.1", 0)
    print(format_url(listener), flush=True)
    create_server(app).run([listener])


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
