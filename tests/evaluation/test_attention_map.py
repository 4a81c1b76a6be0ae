import numpy as np
import pytest
import torch

from inference import InputError
from inference.attention.dense import join, sdpa_attention
from inference.evaluation.attention_map import record_attention

PROMPT = "a red circle moves right"
SMALL = {"num_frames": 24, "num_inference_steps": 4}


class WholeMatrix:
    """Notes all the weights of the third chunk's prompted runs."""

    def __init__(self):
        self.weights = []

    def __deepcopy__(self, memo):
        return self  # each video gets a copy of its attention, and the test needs this one's notes

    def __call__(self, queries, blocks):
        return sdpa_attention(queries, blocks)

    def self_attention(self, queries, blocks, site):
        if (site.chunk, site.kind) == (2, "text"):
            keys = join(blocks, 6).keys.repeat_interleave(3, dim=0)
            weights = (queries @ keys.mT / 32**0.5).softmax(2)
            self.weights.append(torch.nn.functional.pad(weights, (96 - weights.shape[2], 0)))
        return self(queries, blocks)


@pytest.mark.slow
def test_it_equals_the_whole_matrix_and_changes_no_frame(nano):
    seen = record_attention(nano, PROMPT, point=(17, 20, 50), **SMALL)
    whole = WholeMatrix()
    frames = nano.variant(attention=whole)(PROMPT, **SMALL).frames
    weights = torch.stack(whole.weights).view(4, 5, 6, 32, 96)
    assert seen.token == (4, 1, 3)
    np.testing.assert_allclose(seen.of_token.reshape(5, 6, 96), weights[:, :, :, 7].mean(0), atol=1e-5)
    by_age = weights.view(4, 5, 6, 32, 3, 32).sum(5).mean(3).flip(3).permute(1, 2, 0, 3)
    np.testing.assert_allclose(seen.by_age, by_age, atol=1e-5)
    assert np.array_equal(seen.backdrops, frames[::4])
    assert seen._repr_png_().startswith(b"\x89PNG")


def test_evicted_tokens_get_none_and_skipped_steps_are_nan(nano):
    pipe = nano.variant("kv=window", "kv.budget=0.5", "kv.allocation=heads", "reuse=forecast", "reuse.plan=[1,1,1,2]")
    seen = record_attention(pipe, PROMPT, queries=5, prefix_latents=torch.ones(1, 16, 4, 8, 8), num_frames=8)
    assert np.flatnonzero(~np.isnan(seen.by_age[0, 0, :, 0])).tolist() == [0, 16, 32, 48, 56]
    np.testing.assert_allclose(seen.of_token.sum((2, 3, 4)), 1, atol=1e-5)
    assert seen.of_token.any((0, 1, 3, 4)).tolist() == [False] * 3 + [True] * 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"point": (24, 0, 0)}, "frame=24"), ({"point": (1, 2)}, "frame, y, x"), ({"kind": "null"}, "no null pass")],
)
def test_refusals(nano, arguments, message):
    with pytest.raises(InputError, match=message):
        record_attention(nano, PROMPT, **SMALL | arguments)
