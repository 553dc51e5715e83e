"""Read an audio file as the samples that a speech model takes."""

from __future__ import annotations

import io
import shutil
import warnings

import numpy as np

from modelport.core.errors import ServingError, summary
from modelport.core.tensor import Array

_MIN_RATE, _MAX_RATE = 4000, 384_000


def read(data: bytes, rate: int) -> Array:
    """Return one channel at this rate. With ffmpeg any format is read, and otherwise only WAV."""
    from transformers.pipelines.audio_utils import ffmpeg_read

    if not data:
        raise ServingError("the audio is empty")
    if not shutil.which("ffmpeg"):
        return _read_wav(data, rate)
    try:
        return np.asarray(ffmpeg_read(data, rate))
    except ValueError:
        raise ServingError("the audio is not in a format that ffmpeg reads") from None


def _read_wav(data: bytes, rate: int) -> Array:
    from scipy import signal
    from scipy.io import wavfile

    if data[8:12] != b"WAVE":
        raise ServingError(
            "the audio is not a WAV file, and other formats need ffmpeg on the server"
        )
    try:
        with warnings.catch_warnings():  # of metadata, and of a length that a recorder left open
            warnings.simplefilter("ignore")
            own_rate, samples = wavfile.read(io.BytesIO(data))
    except Exception as error:
        raise ServingError(f"the WAV file is damaged or cut short: {summary(error)}") from None
    if not (samples.size and _MIN_RATE <= own_rate <= _MAX_RATE):
        raise ServingError(
            f"the WAV file has {len(samples)} samples at {own_rate} Hz; "
            f"expected some, at {_MIN_RATE} to {_MAX_RATE} Hz"
        )
    if not np.isfinite(samples).all():
        raise ServingError("the WAV file has samples that are NaN or infinite")
    mono = samples.reshape(len(samples), -1).mean(1, dtype=np.float32)
    if samples.dtype.kind != "f":  # 8-bit samples are unsigned
        mono = mono / 2 ** (8 * samples.itemsize - 1) - (samples.dtype.kind == "u")
    return np.asarray(signal.resample_poly(mono, rate, own_rate), np.float32)
