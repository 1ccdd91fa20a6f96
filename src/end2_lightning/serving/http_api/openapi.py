"""Describe `POST /predict` in OpenAPI 3.1, from a model's input and output columns."""

from http import HTTPStatus

import numpy as np

from end2_lightning.serving.http_api.handler import PredictionHandler
from end2_lightning.serving.http_api.json_codec import JsonSchema

JSON_TYPE_BY_PYTHON_TYPE = {bool: "boolean", int: "integer", float: "number", str: "string"}
ERROR_PROPERTIES = {
    "error": {"type": "string", "description": "The fault, and its remedy."},
    "code": {"type": "string", "description": "A stable identifier, such as missing_column."},
}
ROW_INDEX_SCHEMA = {"type": "integer", "description": "The row's 0-based index in the request."}


def build_component_schemas(handler: PredictionHandler) -> dict[str, JsonSchema]:
    """Return the schemas to which `build_predict_operation` refers. This runs the model of `handler` once."""
    return {
        "Row": handler.encoder.build_row_schema(),
        "Prediction": _build_prediction_schema(handler),
        "RowError": _build_object_schema({"row": ROW_INDEX_SCHEMA, **ERROR_PROPERTIES}),
        "RequestError": _build_object_schema(ERROR_PROPERTIES),
    }


def build_predict_operation(max_row_count: int, max_body_bytes: int) -> JsonSchema:
    """Return the body and responses of `POST /predict`, with the limits `max_row_count` and `max_body_bytes`."""
    row = _build_reference("Row")
    row_list = {"type": "array", "items": row, "maxItems": max_row_count}
    row_error = _build_reference("RowError")
    entry = {"oneOf": [_build_reference("Prediction"), row_error]}
    request_error = _build_reference("RequestError")

    contents_by_status = {
        HTTPStatus.OK: _build_content(
            "One entry for each row, in order. An invalid row has an error in place of its prediction.",
            {"type": "array", "items": entry},
        ),
        HTTPStatus.BAD_REQUEST: _build_content("The body is not JSON.", request_error),
        HTTPStatus.CONTENT_TOO_LARGE: _build_content(
            f"The body has more than {max_body_bytes:,} bytes or {max_row_count:,} rows.",
            request_error,
        ),
        HTTPStatus.UNPROCESSABLE_CONTENT: _build_content(
            "Every row is invalid.", {"type": "array", "items": row_error}
        ),
        HTTPStatus.INTERNAL_SERVER_ERROR: _build_content("The model failed.", request_error),
    }
    request_body = _build_content("One row, or a list of rows.", {"anyOf": [row, row_list]})
    return {
        "requestBody": {"required": True, **request_body},
        "responses": {str(status.value): content for status, content in contents_by_status.items()},
    }


def _build_prediction_schema(handler: PredictionHandler) -> JsonSchema:
    properties = {}
    for name, values in handler.predict_example().items():
        properties[name] = _build_output_schema(values)
    properties["row"] = ROW_INDEX_SCHEMA

    labels = handler.predictor.formatter.prediction_labels
    if labels:
        properties["prediction"] = {"enum": labels}
    return _build_object_schema(properties)


def _build_output_schema(values: np.ndarray) -> JsonSchema:
    """Return the schema of an output column with these `values`. A number that is not finite is sent as null."""
    json_type = JSON_TYPE_BY_PYTHON_TYPE.get(type(values.item(0)), "string")
    if json_type == "number":
        return {"type": ["number", "null"]}
    return {"type": json_type}


def _build_object_schema(properties: JsonSchema) -> JsonSchema:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _build_reference(schema_name: str) -> JsonSchema:
    return {"$ref": f"#/components/schemas/{schema_name}"}


def _build_content(description: str, schema: JsonSchema) -> JsonSchema:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
