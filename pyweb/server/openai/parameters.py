"""Reads a request's body into a Pydantic model, and words what is wrong with it as the API's errors."""

import json
import math
import re
from typing import Annotated, Any, Self

import pydantic
from pydantic import ValidationInfo, field_validator, model_validator
from pydantic_core import ErrorDetails

from pyweb.server.openai.errors import ApiError, invalid, unsupported

Json = dict[str, Any]
Ignored = Annotated[Any, "ignored"]
"""A parameter that no answer depends on, so any value is accepted."""
Refused = Annotated[Any, "refused"]
"""A parameter that would change the result and is not implemented. Only its default value is accepted."""

_MAX_DEPTH = 64
_TOO_DEEP = f"is nested more than {_MAX_DEPTH} deep; flatten it"
_SURROGATE = re.compile("[\ud800-\udfff]")
# The value to ask for, by the type of Pydantic's error.
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "an object",
    "float_type": "a number",
    "greater_than_equal": "at least {ge}",
    "int_type": "a whole number",
    "less_than_equal": "at most {le}",
    "list_type": "a list",
    "literal_error": "{expected}",
    "model_type": "an object",
    "string_type": "a string",
    "too_long": "at most {max_length} items",
    "too_short": "at least {min_length} item",
}


class Parameters(pydantic.BaseModel, strict=True, extra="forbid"):
    """A JSON object of a request. Validators raise `ApiError`, which Pydantic lets through with its own code."""

    @classmethod
    def from_body(cls, data: bytes) -> Self:
        try:
            return cls.model_validate(parse_body(data))
        except pydantic.ValidationError as error:
            # An unknown name comes first, because a misspelt parameter is also a missing one.
            raise _refusal(min(error.errors(), key=lambda each: each["type"] != "extra_forbidden")) from None

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, given: object) -> object:
        return {name: value for name, value in given.items() if value is not None} if isinstance(given, dict) else given

    @field_validator("*", mode="before")
    @classmethod
    def _whole_floats_are_ints(cls, value: object) -> object:
        """JSON has one kind of number, and pandas writes 3 as 3.0."""
        return int(value) if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 else value

    @field_validator("*")
    @classmethod
    def _check_refused(cls, value: object, info: ValidationInfo) -> object:
        field = cls.model_fields[name := str(info.field_name)]
        # In Python 1 == True, but in JSON a number is never a boolean.
        is_default = value == field.default and isinstance(value, bool) == isinstance(field.default, bool)
        if "refused" in field.metadata and not is_default:
            raise unsupported(name, f"leave it out, or set it to {json.dumps(field.default)}")
        return value


def _refusal(error: ErrorDetails) -> ApiError:
    """One of Pydantic's errors as the API's. A wrong item of a list is reported under the list's name."""
    param = ".".join(part[:60] for part in error["loc"] if isinstance(part, str))
    if error["type"] == "extra_forbidden":
        return ApiError(400, "unknown_parameter", f"there is no parameter {param!r}; leave it out", param)
    if error["type"] == "missing":
        return ApiError(400, "missing_required_parameter", f"{param} is missing; add it", param)
    expected = _EXPECTED.get(error["type"], "another value").format_map(error.get("ctx", {}))
    return invalid(param, f"cannot take {json.dumps(error['input']):.60}; give {expected}")


def parse_body(data: bytes) -> Json:
    try:
        body = json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise _malformed(f"is not UTF-8 at byte {error.start}; send it in that encoding, uncompressed") from None
    except json.JSONDecodeError as error:
        raise _malformed(f"is not JSON ({error}); send a JSON object") from None
    except ValueError:
        raise _malformed("has a number with thousands of digits; send a smaller one") from None
    except RecursionError:
        raise _malformed(_TOO_DEEP) from None
    if not isinstance(body, dict):
        raise _malformed("is JSON but not an object; send the parameters by name")
    _check_json(body, _MAX_DEPTH)
    return body


def _check_json(value: object, depth_left: int) -> None:
    """Refuses lone surrogates, NaN and deep nesting, which `json.loads` accepts and later code would fail on."""
    match value:
        case str() if found := _SURROGATE.search(value):
            raise _malformed(f"has a lone surrogate, U+{ord(found[0]):04X}; send whole characters")
        case float() if not math.isfinite(value):
            raise _malformed(f"has the number {value}; send finite ones")
        case list() | dict():
            if not depth_left:
                raise _malformed(_TOO_DEEP)
            for item in [*value, *value.values()] if isinstance(value, dict) else value:
                _check_json(item, depth_left - 1)


def _malformed(problem: str) -> ApiError:
    return ApiError(400, "invalid_json", f"the body {problem}")
