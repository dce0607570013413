"""Inputs for a model that is no causal language model: the user's files, or built-in ones."""

import inspect
import itertools
import math
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit._extras import require
from kbit.ptq import evaluation
from kbit.ptq.data import marked_windows
from kbit.ptq.text import as_text, files_in, read_passages

_MOST, _BUILT_IN = 32, 8  # inputs
_SECONDS, _BUILT_IN_SECONDS = 30, 4
_IMAGES = ".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"
_SOUNDS = ".wav", ".flac", ".ogg", ".opus", ".mp3", ".aiff"


class Sample(NamedTuple):
    name: str
    batches: list[dict[str, Tensor]]
    """Keyword arguments, each for one input."""


class NoSample(ValueError):
    """kbit cannot make this model's inputs."""


def make_sample(model: Any, tokenizer: Any, folder: Path, inputs: Path | None) -> Sample:
    """`folder` has the model's processors. A model such as CLIP gets a text with each image."""
    main, takes = model.main_input_name, inspect.signature(model.forward).parameters
    needs_both = "pixel_values" in takes and "input_ids" in takes and not model.can_generate()
    if inputs is not None and not inputs.exists() and main != "input_ids":
        raise FileNotFoundError(f"{inputs} does not exist")
    if needs_both:
        has_images = inputs is not None and bool(_files(inputs, _IMAGES, required=False))
        images = _images(model, folder, inputs if has_images else None)
        texts = _texts(model, tokenizer, None if has_images else inputs)
        pairs = zip(images.batches, itertools.cycle(texts.batches))
        return Sample(f"{images.name}, with {texts.name}", [a | b for a, b in pairs])
    if main == "input_ids":
        return _texts(model, tokenizer, inputs)
    if main == "pixel_values":
        return _images(model, folder, inputs)
    if main in ("input_features", "input_values"):
        return _sounds(folder, inputs)
    raise NoSample(f"kbit has no sample of {type(model).__name__}'s {main}")


def _texts(model: Any, tokenizer: Any, source: Path | None) -> Sample:
    if tokenizer is None:
        raise NoSample(
            f"{type(model).__name__} is not a causal language model, and has no tokenizer"
        )
    text = as_text(read_passages(source, "test"), tokenizer)
    ids = evaluation.first_tokens(tokenizer, text, evaluation.MAX_TOKENS)
    windows = marked_windows(model, tokenizer, ids)
    name = f"{windows[:_MOST].numel()} tokens of {source.name if source else 'the built-in text'}"
    return Sample(name, [{"input_ids": window[None]} for window in windows[:_MOST]])


def _files(inputs: Path, suffixes: tuple[str, ...], required: bool = True) -> list[Path]:
    found = [file for file in files_in(inputs) if file.suffix.lower() in suffixes]
    if required and not found:
        raise ValueError(f"this model takes {', '.join(suffixes)} files, and {inputs} has none")
    return found[:_MOST]


def _processor(kind: str, folder: Path) -> Any:
    if not any(folder.glob("*processor_config.json")):
        return None
    auto = getattr(require("transformers"), kind)
    try:
        return auto.from_pretrained(folder, trust_remote_code=False)
    except (ValueError, OSError, ImportError) as error:
        cause = str(error).strip().partition(". ")[0]
        raise NoSample(f"its preprocessor cannot be used: {cause}") from None


def _images(model: Any, folder: Path, inputs: Path | None) -> Sample:
    processor = _processor("AutoImageProcessor", folder)
    generator = torch.Generator().manual_seed(0)
    image, name = require("PIL.Image"), f"{_BUILT_IN} built-in synthetic images"
    if inputs is not None:
        if processor is None:
            raise NoSample("it has no image processor")
        upright = require("PIL.ImageOps").exif_transpose
        pictures = (upright(image.open(file)).convert("RGB") for file in _files(inputs, _IMAGES))
        batches = [dict(processor(images=each, return_tensors="pt")) for each in pictures]
        return Sample(f"{len(batches)} images from {inputs.name}", batches)
    if processor is None:
        config = getattr(model.config, "vision_config", model.config)
        size, channels = getattr(config, "image_size", 224), getattr(config, "num_channels", 3)
        height, width = (size, size) if isinstance(size, int) else size[-2:]
        drawn = (_discs(channels, height, width, generator) for _ in range(_BUILT_IN))
        return Sample(name, [{"pixel_values": 2 * each[None] - 1} for each in drawn])
    drawn = (_discs(3, 256, 256, generator).mul(255).byte() for _ in range(_BUILT_IN))
    pictures = (image.fromarray(each.permute(1, 2, 0).numpy()) for each in drawn)
    return Sample(name, [dict(processor(images=each, return_tensors="pt")) for each in pictures])


def _discs(channels: int, height: int, width: int, generator: torch.Generator) -> Tensor:
    """Overlapping discs of all sizes, whose edges and spectrum are like those of photographs."""
    y, x = torch.linspace(0, 1, height)[:, None], torch.linspace(0, 1, width)
    picture = torch.full((channels, height, width), 0.5)
    for index, draw in enumerate(torch.rand(200, 3 + channels, generator=generator), 1):
        inside = (y - draw[0]) ** 2 + (x - draw[1]) ** 2 < 0.3 / index
        picture = torch.where(inside, (0.6 * draw[2] + 0.4 * draw[3:]).view(-1, 1, 1), picture)
    return picture


def _sounds(folder: Path, inputs: Path | None) -> Sample:
    if (extractor := _processor("AutoFeatureExtractor", folder)) is None:
        raise NoSample("it has no feature extractor")
    rate, generator = extractor.sampling_rate, torch.Generator().manual_seed(0)
    if inputs is None:
        clips = [_vowels(rate, generator).numpy() for _ in range(_BUILT_IN // 2)]
        name = f"{len(clips)} built-in synthetic sounds"
    else:
        clips = [_read_sound(file, rate) for file in _files(inputs, _SOUNDS)]
        name = f"{len(clips)} recordings from {inputs.name}"
    batches = [dict(extractor(clip, sampling_rate=rate, return_tensors="pt")) for clip in clips]
    return Sample(name, batches)


def _read_sound(file: Path, rate: int) -> Any:
    soundfile = require("soundfile")
    try:
        with soundfile.SoundFile(file) as opened:
            values = opened.read(_SECONDS * opened.samplerate, "float32", always_2d=True)
    except soundfile.SoundFileError as error:
        raise ValueError(f"{file} cannot be read: {error}") from None
    return require("soxr").resample(values.mean(1), opened.samplerate, rate)


def _vowels(rate: int, generator: torch.Generator) -> Tensor:
    """A gliding voice with two resonances, in syllables of a quarter of a second."""
    time = torch.arange(_BUILT_IN_SECONDS * rate) / rate
    syllables = torch.rand(3, 4 * _BUILT_IN_SECONDS, generator=generator)
    pitch, first, second = syllables[:, (4 * time).long()]
    pitch, harmonics = 110 + 40 * pitch + 10 * time.sin(), torch.arange(1, 25)[:, None]
    peaks = 300 + 500 * first, 900 + 1400 * second
    gains = sum(1 / (1 + ((harmonics * pitch - peak) / 100) ** 2) for peak in peaks)
    voice = (gains * (2 * math.pi * harmonics * (pitch / rate).cumsum(0)).sin()).sum(0)
    wave: Tensor = 0.1 * voice * (4 * math.pi * time).sin().abs()
    return wave + 0.002 * torch.randn(len(time), generator=generator)
