"""Reads a WAV file for voice_activity.py. Python's `wave` module does not read float samples."""

import struct

import numpy as np

PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE


def read_wav(path, rate):
    """Returns a file's audio as one channel of float32 samples from -1 to 1, at this rate."""
    chunks = _chunks(path.read_bytes())
    remedy = f"convert it with `ffmpeg -i {path.name} out.wav`"
    if len(chunks.get(b"fmt ", b"")) < 16 or b"data" not in chunks:
        raise ValueError(f"{path} is not a WAV file, or is cut short; {remedy}")
    kind, channels, own_rate, _, _, bits = struct.unpack_from("<HHIIHH", chunks[b"fmt "])
    if kind == EXTENSIBLE:
        kind = int.from_bytes(chunks[b"fmt "][24:26], "little")
    width, data = (bits + 7) // 8, chunks[b"data"]
    if width not in {PCM: (1, 2, 3, 4), FLOAT: (4, 8)}.get(kind, ()):
        raise ValueError(f"{path} holds neither PCM nor float samples; {remedy}")
    if not channels or own_rate < 1000:
        raise ValueError(f"{path} claims {channels} channels at {own_rate} Hz; {remedy}")

    count = len(data) // (width * channels) * channels
    if kind == FLOAT:
        samples = np.frombuffer(data, f"<f{width}", count)
    elif width == 1:  # Only 8-bit samples are unsigned.
        samples = np.frombuffer(data, np.uint8, count) / 128 - 1
    else:  # The samples become the high bytes of 32-bit integers.
        wide = np.zeros((count, 4), np.uint8)
        wide[:, -width:] = np.frombuffer(data, np.uint8, count * width).reshape(count, width)
        samples = wide.view("<i4") / 2**31
    if not np.isfinite(samples).all():
        raise ValueError(f"{path} holds samples that are NaN or infinite; {remedy}")
    mono = samples.reshape(-1, channels).mean(axis=1)
    if not (length := len(mono) * rate // own_rate):
        raise ValueError(f"{path} holds no audio")
    if own_rate != rate:  # Cutting or padding the spectrum resamples without aliasing.
        mono = np.fft.irfft(np.fft.rfft(mono), length) * (length / len(mono))
    return mono.astype(np.float32)


def _chunks(data):
    """Returns the chunks by name. One that claims more than the file has gets the rest of it."""
    found, start = {}, 12
    while data[:4] + data[8:12] == b"RIFFWAVE" and start + 8 <= len(data):
        name, size = struct.unpack_from("<4sI", data, start)
        found.setdefault(name, memoryview(data)[start + 8 : start + 8 + size])
        start += 8 + size + size % 2
    return found
