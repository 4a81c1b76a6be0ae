"""Prompts as T5 gets them: after the caption cleaner that MAGI-1 was trained with."""

import warnings
from collections.abc import Collection
from typing import Any

from inference.errors import InputError, MagiflowWarning
from inference.support.vocabulary import warn_of_unknown_words

MATERIAL_LOSS = 0.1
"""The share of a prompt's letters and digits whose loss is worth a warning."""


def clean_caption(text: str) -> str:
    """Apply the DeepFloyd cleaner twice. diffusers has it as a method that reads only class attributes."""
    from diffusers import PixArtAlphaPipeline

    pipeline: Any = PixArtAlphaPipeline
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # BeautifulSoup remarks on text that looks like a file name
        return str(pipeline._clean_caption(pipeline, pipeline._clean_caption(pipeline, text)))


def clean_prompt(prompt: str, vocabulary: Collection[str] = ()) -> str:
    """Return the cleaned prompt. Refuse one that cleaning empties, and warn of what the model will not get."""
    words = prompt.split()
    if words and set(words) <= set(vocabulary):
        return " ".join(words)  # the cleaner would change none of these, and importing it takes seconds
    cleaned = clean_caption(prompt)
    before, after = (sum(map(str.isalnum, text)) for text in (prompt, cleaned))
    if not after:
        raise InputError(
            f"Nothing is left of the prompt {prompt[:80]!r} after cleaning, which removes Chinese characters, "
            "URLs and markup. Describe the video in English words."
        )
    if after < (1 - MATERIAL_LOSS) * before:
        warnings.warn(f"Cleaning shortened the prompt to {cleaned!r}.", MagiflowWarning, stacklevel=2)
    warn_of_unknown_words(cleaned, vocabulary)
    return cleaned
