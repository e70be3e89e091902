"""Turns arguments into the JSON that the native module takes, and its bytes into arrays."""

from __future__ import annotations

import base64
import io
import json
import operator
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from .errors import FileError, InvalidInputError
from .options import Image, Lora, Prompt

if TYPE_CHECKING:
    import numpy as np
    import numpy.typing as npt

    Floats: TypeAlias = npt.NDArray[np.float32]


def _plain(value: Any) -> Any:
    """What stands in JSON for a value that has no form there."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return list(value)
    raise TypeError(f"a {type(value).__name__} has no place here")


def to_json(value: Any) -> str:
    try:
        # The round trip refuses a lone surrogate by name.
        return json.dumps(value, default=_plain, allow_nan=False, ensure_ascii=False).encode().decode()
    except (TypeError, ValueError, RecursionError) as cause:
        raise InvalidInputError(f"an argument cannot be used: {cause}") from None


def load_options(options: Mapping[str, Any]) -> str:
    given = options.get("lora") or []
    listed = [given] if isinstance(given, str | os.PathLike | Lora) else given
    if isinstance(listed, Mapping):
        raise InvalidInputError("`lora` must be a path or a list; to name an adapter, give Lora(path, name=...)")
    adapters = [adapter if isinstance(adapter, Lora) else Lora(adapter) for adapter in listed]
    return to_json({**options, "lora": [(adapter.path, adapter.scale, adapter.name) for adapter in adapters]})


def settings(given: Mapping[str, Any]) -> str:
    """All but the images, which are part of the prompt."""
    plain = {name: value for name, value in given.items() if name != "images"}
    if isinstance(plain.get("stop"), str):
        plain["stop"] = [plain["stop"]]
    if hasattr(plain.get("schema"), "model_json_schema"):
        plain["schema"] = plain["schema"].model_json_schema()
    if isinstance(plain.get("logit_bias"), Mapping):
        plain["logit_bias"] = {str(token): bias for token, bias in plain["logit_bias"].items()}
    return to_json(plain)


def _image_part(image: Image) -> dict[str, Any]:
    if isinstance(image, str | os.PathLike):
        try:
            file = Path(image).read_bytes()
        except OSError as cause:
            raise FileError(f"cannot read the image {image}: {cause.strerror}") from None
    elif isinstance(image, bytes):
        file = image
    elif hasattr(image, "save"):
        # PNG loses nothing, and has neither CMYK nor YCbCr.
        saved = io.BytesIO()
        is_plain = getattr(image, "mode", "RGB") not in ("CMYK", "YCbCr")
        (image if is_plain else image.convert("RGB")).save(saved, format="PNG")  # type: ignore[attr-defined]
        file = saved.getvalue()
    else:
        raise InvalidInputError(f"an image is a path, bytes or an image of Pillow's, and not a {type(image).__name__}")
    return {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{base64.b64encode(file).decode()}"}}


def _with_image_objects(message: Any) -> Any:
    """Encodes the parts `{"type": "image", "image": ...}`. A string there is never taken for a path, since it may be a user's."""
    if not isinstance(message, Mapping) or not isinstance(message.get("content"), list):
        return message

    def encode(part: Any) -> Any:
        is_object = isinstance(part, Mapping) and not isinstance(part.get("image", ""), str)
        return _image_part(part["image"]) if is_object else part

    return {**message, "content": [encode(part) for part in message["content"]]}


def prompt(given: Prompt, options: Mapping[str, Any]) -> str:
    images = options.get("images") or []
    if not isinstance(images, list | tuple):
        raise InvalidInputError("`images` must be a list")
    if images and isinstance(given, str):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, list | tuple) and not images:
        return to_json(given)
    items = [_with_image_objects(item) for item in given]
    if images:
        if not items or not isinstance(items[-1], Mapping):
            raise InvalidInputError("`images` need a text or a list of messages as the prompt")
        content = items[-1].get("content") or []
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        items[-1] = {**items[-1], "content": [*map(_image_part, images), *parts]}
    return to_json(items)


def texts(given: Iterable[str], name: str) -> list[str]:
    listed = [] if isinstance(given, str) else list(given)
    if isinstance(given, str) or not all(isinstance(text, str) for text in listed):
        raise InvalidInputError(f"`{name}` must be a list of strings")
    return listed


def token_ids(given: Iterable[int]) -> list[int]:
    try:
        ids = [operator.index(token) for token in given]
    except TypeError:
        raise InvalidInputError("token ids must be a list of integers") from None
    if ids and not 0 <= min(ids) <= max(ids) < 1 << 32:
        raise InvalidInputError("a token id is out of range")
    return ids


def floats(values: bytearray) -> Floats:
    # NumPy takes a tenth of a second to import, which the program and most replies need not wait for.
    import numpy as np

    return np.frombuffer(values, np.float32)


def float_bytes(values: npt.ArrayLike) -> tuple[bytes, tuple[int, ...]]:
    """The values as `float32`, and their shape. Integers are refused, since their scale is unknown."""
    import numpy as np

    array = np.asarray(values)
    if array.dtype.kind != "f":
        raise InvalidInputError(f"the array has the type {array.dtype}; give floats")
    return array.astype(np.float32, copy=False).tobytes(), array.shape
