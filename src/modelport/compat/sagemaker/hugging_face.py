"""The functions of `sagemaker_huggingface_inference_toolkit.decoder_encoder`."""

from __future__ import annotations

import base64
import csv
import datetime
import io
from typing import Any, Callable

from modelport.compat.sagemaker.errors import UnsupportedFormatError
from modelport.content import array_formats, csv_arrays, media_types
from modelport.core.errors import ServingError, clip, listing

_IMAGES = {name: f"image/{name.lower()}" for name in ("JPEG", "PNG", "TIFF", "BMP", "GIF", "WEBP")}
_IMAGES["X_IMAGE"] = "image/x-image"
_AUDIO = {
    "FLAC": "audio/x-flac",
    "MP3": "audio/mpeg",
    "WAV": "audio/wave",
    "OGG": "audio/ogg",
    "X_AUDIO": "audio/x-audio",
}
TYPES = {
    **_IMAGES,
    **_AUDIO,
    "VISION_TYPES": list(_IMAGES.values()),
    "AUDIO_TYPES": list(_AUDIO.values()),
}
WRITABLE = (*array_formats.WRITABLE, *_IMAGES.values())


def decode(content: Any, content_type: str = media_types.JSON) -> Any:
    media = media_types.parse(content_type)
    if media.name == media_types.JSON:
        return media_types.read_json(media_types.text(content, media.charset))
    if media.name == media_types.CSV:
        return _read_csv(media_types.text(content, media.charset))
    if media.name == media_types.NPY:
        return array_formats.read_npy(content)
    if media.name.startswith("image/"):
        return {"inputs": _read_image(content)}
    if media.name.startswith("audio/"):
        return {"inputs": bytes(content)}
    raise UnsupportedFormatError(content_type)


def encode(content: Any, accept_type: str = media_types.JSON) -> bytes | str:
    name = media_types.parse(accept_type).name
    if name == media_types.JSON:
        style = {"ensure_ascii": False, "allow_nan": False, "separators": (",", ":")}
        return media_types.write_json(content, default=_plain, **style)
    if name == media_types.CSV:
        return _write_csv([content] if isinstance(content, dict) else list(content))
    if name == media_types.NPY:
        return array_formats.write(content, name)
    if name in _IMAGES.values() and hasattr(content, "save"):
        return _write_image(content, "PNG" if name == _IMAGES["X_IMAGE"] else name[6:].upper())
    raise UnsupportedFormatError(accept_type)


def _read_csv(text: str) -> dict[str, Any]:
    rows = [(line, row) for line, row in csv_arrays.numbered_rows(text) if "".join(row).strip()]
    header = [name.strip().lower() for name in rows[0][1]] if rows else []
    if len(rows) < 2 or not {"inputs", "question", "context"} & set(header):
        raise ServingError(
            f"the CSV begins with {clip(listing(header))}; expected the header `inputs`, "
            "or `question,context`, and then rows"
        )
    for line, row in rows:
        if len(row) != len(header):
            raise ServingError(
                f"line {line} of the CSV has {len(row)} fields; expected {len(header)}, as in its "
                "header. Quote a text that has a comma"
            )
    records = [dict(zip(header, row)) for _, row in rows[1:]]
    return {"inputs": [r["inputs"] for r in records] if "inputs" in header else records}


def _write_csv(rows: list[Any]) -> str:
    if not all(isinstance(row, dict) for row in rows):
        raise UnsupportedFormatError("text/csv, for a response that is no list of objects,")
    out = io.StringIO()
    writer = csv.DictWriter(out, list({key: None for row in rows for key in row}))
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def _read_image(content: bytes) -> Any:
    from PIL import Image

    try:
        return Image.open(io.BytesIO(content)).convert("RGB")
    except Image.UnidentifiedImageError:
        raise ServingError("the body is not an image of a kind that Pillow knows") from None
    except (OSError, Image.DecompressionBombError) as error:
        raise ServingError(f"the body is not a whole image: {error}") from None


def _write_image(image: Any, image_format: str) -> bytes:
    out = io.BytesIO()
    image.save(out, format=image_format)
    return out.getvalue()


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.datetime):
        return str(value)
    if hasattr(value, "getpixel"):
        return base64.b64encode(_write_image(value, "PNG")).decode()
    return media_types.plain(value)


CODERS: dict[str, Callable[..., Any]] = {
    "decode": decode,
    "encode": encode,
    "decode_json": lambda content: decode(content, media_types.JSON),
    "decode_csv": lambda content: decode(content, media_types.CSV),
    "decode_image": lambda content: decode(content, _IMAGES["X_IMAGE"]),
    "decode_audio": lambda content: decode(content, _AUDIO["X_AUDIO"]),
    "encode_json": lambda content, accept_type=None: encode(content, media_types.JSON),
    "encode_csv": lambda content, accept_type=None: encode(content, media_types.CSV),
    "encode_image": lambda image, accept_type=_IMAGES["PNG"]: encode(image, accept_type),
}
