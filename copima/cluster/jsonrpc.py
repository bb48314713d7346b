"""A JSON-RPC 2.0 dispatcher for a fixed set of functions: https://www.jsonrpc.org/specification"""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any

import orjson

from copima.exceptions import UsageError

logger = logging.getLogger(__name__)
PARSE_ERROR, INVALID_REQUEST, METHOD_NOT_FOUND, INVALID_PARAMS, INTERNAL_ERROR = -32700, -32600, -32601, -32602, -32603
MAX_BATCH_SIZE = 100
Methods = Mapping[str, Callable[..., Any]]


def handle_message(body: bytes, methods: Methods) -> Any:
    """Return the response, or None for notifications. A method rejects its parameters by raising UsageError."""
    try:
        message = orjson.loads(body)
    except orjson.JSONDecodeError:
        return create_error(None, PARSE_ERROR, "The request is not valid JSON.")
    if not isinstance(message, list):
        return _handle_request(message, methods)
    if not 0 < len(message) <= MAX_BATCH_SIZE:
        return create_error(None, INVALID_REQUEST, f"A batch must contain 1 to {MAX_BATCH_SIZE} requests.")
    return [response for request in message if (response := _handle_request(request, methods))] or None


def create_error(request_id: Any, code: int, message: str) -> dict[str, Any]:
    return {"jsonrpc": "2.0", "id": request_id, "error": {"code": code, "message": message}}


def _is_valid_request(request: Any) -> bool:
    return (
        isinstance(request, dict)
        and request.get("jsonrpc") == "2.0"
        and isinstance(request.get("method"), str)
        and isinstance(request.get("params", []), list | dict)
        and type(request.get("id")) in (str, int, float, type(None))
    )


def _handle_request(request: Any, methods: Methods) -> dict[str, Any] | None:
    if not _is_valid_request(request):
        message = 'Expected a request such as {"jsonrpc": "2.0", "id": 1, "method": "status"}.'
        return create_error(None, INVALID_REQUEST, message)
    response = _call_method(request.get("id"), methods, request["method"], request.get("params", []))
    return response if "id" in request else None


def _call_method(request_id: Any, methods: Methods, name: str, params: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if name not in methods:
        return create_error(request_id, METHOD_NOT_FOUND, f"Unknown method. Choose from: {', '.join(methods)}.")
    signature = inspect.signature(methods[name])
    try:
        arguments = signature.bind(**params) if isinstance(params, dict) else signature.bind(*params)
    except TypeError:
        message = f"{name} takes {', '.join(signature.parameters) or 'no parameters'}."
        return create_error(request_id, INVALID_PARAMS, message)
    try:
        # Serializing here prevents an unserializable result from failing the rest of a batch.
        result = orjson.Fragment(orjson.dumps(methods[name](*arguments.args, **arguments.kwargs), default=str))
    except UsageError as error:
        return create_error(request_id, INVALID_PARAMS, str(error))
    except Exception as error:
        logger.error("The JSON-RPC method %s failed: %r", name, error)
        return create_error(
            request_id, INTERNAL_ERROR, f"{name} failed with {type(error).__name__}. See the crawl's log."
        )
    return {"jsonrpc": "2.0", "id": request_id, "result": result}
