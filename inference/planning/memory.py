"""What a generation holds, on the GPU and in host memory, and when."""

from dataclasses import dataclass

from inference.core.coders import CodecFootprint
from inference.planning.activations import head_share, layer_kv_bytes, step_bytes
from inference.planning.job import Job
from inference.planning.weights import dit_bytes, text_encoder_bytes, vae_footprint
from inference.planning.work import Work

RUNTIME_BYTES = 400_000_000
"""Python and the libraries, as measured with PyTorch's CPU build."""
CUDA_RUNTIME_BYTES = 2_000_000_000
CUDA_CONTEXT_BYTES = 600_000_000
UNFRAGMENTED_SHARE = 0.95
"""These three are allowances, not measurements."""
PINNED = 2
"""At most, since PyTorch rounds each block of pinned memory up to a power of two."""
LAYERS_ON_GPU = 2
"""When offloading: the one that computes, and the one being fetched."""


@dataclass(frozen=True)
class Memory:
    """Bytes, for one rank."""

    dit: int
    text_encoder: int
    vae: int
    history: int
    in_flight: int
    """K/V that the reuse policy keeps."""
    activations: int
    decoding: int
    moved: int
    """From host to GPU at each step that makes a run."""
    gpu: int
    """The peak of tensors on the GPU; 0 for a run on the CPU."""
    host: int
    """The peak in host memory, of all ranks together."""


def usable(card_bytes: float) -> float:
    """What a card has left for tensors."""
    return UNFRAGMENTED_SHARE * card_bytes - CUDA_CONTEXT_BYTES


def estimate_memory(job: Job, work: Work) -> Memory:
    settings, model = job.settings, job.settings.model
    dit, text = dit_bytes(settings), text_encoder_bytes(settings) if job.encodes_text else 0
    vae = vae_footprint(settings) if job.uses_vae else CodecFootprint()
    decoder, encoder = vae.decoder + vae.state, vae.encoder if job.prefix else 0
    history = int(job.kv.history_bytes(settings, work.history_chunks) * head_share(job))
    in_flight = int(work.held_runs * settings.geometry.layers * layer_kv_bytes(job))
    tables, step, decoding = (
        settings.family.cost.table_bytes(job.chunks, job.prompt_rows),
        step_bytes(job, work),
        vae.scratch,
    )
    frames = 2 * settings.num_frames * settings.height * settings.width * 3 * job.keeps_frames
    kept_text = text if model.text_encoder.get("keep_loaded") else 0

    # The decoder stays from the first finished chunk on. A chunk is decoded between steps, beside the K/V.
    sampling = decoder + in_flight + tables + max(step, decoding)
    moved = gpu = 0
    if job.on_gpu:
        streamed = sum(dit.layers) if settings.offload else 0
        fetched = LAYERS_ON_GPU * max(dit.layers) if settings.offload else 0
        parked = history if job.kv.offload else 0
        history_here = history - parked + LAYERS_ON_GPU * parked // settings.geometry.layers
        gpu_text, gpu_kept = (text, kept_text) if model.text_encoder.get("device", "cpu") != "cpu" else (0, 0)
        moved = streamed + parked
        gpu = dit.total - streamed + max(gpu_text, gpu_kept + fetched + history_here + sampling)
        always = job.ranks * (CUDA_RUNTIME_BYTES + streamed + fetched)
        host = always + max(text - gpu_text, kept_text - gpu_kept + job.ranks * (PINNED * parked + encoder + frames))
    else:
        later = kept_text + job.ranks * (encoder + history + sampling + frames)
        host = job.ranks * (RUNTIME_BYTES + dit.total) + max(text, later)
    return Memory(dit.total, text, decoder + encoder, history, in_flight, tables + step, decoding, moved, gpu, host)
