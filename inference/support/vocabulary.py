"""The warning for words that a small model was never taught."""

import re
from collections.abc import Collection

from inference.errors import warn_if


def words_of(prompt: str) -> list[str]:
    return re.findall(r"\w+", prompt.lower())


def warn_of_unknown_words(prompt: str, vocabulary: Collection[str]) -> None:
    """Warn if the prompt has words outside the vocabulary. An empty vocabulary stands for any word."""
    unknown = [word for word in dict.fromkeys(words_of(prompt)) if word not in vocabulary]
    warn_if(
        vocabulary and unknown,
        f"This model does not know {', '.join(unknown[:10])}. Its words are: {' '.join(vocabulary)}.",
    )
