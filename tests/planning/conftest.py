import math

import pytest

from inference.config.compose import compose, instantiate
from inference.job import Job


@pytest.fixture(scope="session")
def job():
    """`job(*overrides)` is that generation on a GPU, with a VAE of the release's size."""

    def make(*overrides, **fields):
        settings = compose(overrides)
        chunks = math.ceil(settings.num_frames / (4 * settings.model.sampler.chunk_width))
        fields = {"uses_vae": True, **fields}
        return Job(settings, instantiate(settings.reuse), instantiate(settings.kv), chunks, **fields)

    return make
