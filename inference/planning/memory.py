"""Estimates the memory that a generation holds at each stage, on the GPU and on the host."""

from dataclasses import dataclass

from inference.config.placement import TEXT_ON_CARD
from inference.job import Job
from inference.planning.activations import head_share, lasting_buffer_bytes, layer_kv_bytes, step_bytes
from inference.planning.weights import dit_bytes, mapped_dit_bytes, used_text_encoder, used_vae
from inference.planning.work import Work

RUNTIME_BYTES = 400_000_000
"""Python and the libraries, as measured with PyTorch's CPU build."""
CUDA_RUNTIME_BYTES = 2_000_000_000
CUDA_CONTEXT_BYTES = 600_000_000
UNFRAGMENTED_SHARE = 0.95
"""These three are allowances, not measurements."""
PINNED = 2
"""Pinned memory takes up to twice its size, since PyTorch rounds each block up to a power of two."""
LAYERS_ON_GPU = 2
"""Offloading keeps two layers on the GPU: the one that computes, and the one that is being fetched."""


@dataclass(frozen=True)
class Memory:
    """The bytes that a job needs for each purpose, on one rank."""

    dit: int
    text_encoder: int
    vae: int
    history: int
    in_flight: int
    """K/V that the reuse policy keeps."""
    activations: int
    decoding: int
    moved: int
    """The bytes that move from the host to the GPU at each step that makes a run."""
    gpu: int
    """The peak of tensors on the GPU; 0 for a run on the CPU."""
    host: int
    """The peak in host memory, of all ranks together. Files that are mapped and read only once do not count."""


def usable(card_bytes: float) -> float:
    """Return the bytes that a card has left for tensors."""
    return UNFRAGMENTED_SHARE * card_bytes - CUDA_CONTEXT_BYTES


def estimate_memory(job: Job, work: Work) -> Memory:
    settings, model = job.placed, job.placed.model
    dit, text, vae = dit_bytes(settings), used_text_encoder(job), used_vae(job)
    # The encoder of a source stays beside the decoder, while that of a prefix is used once.
    decoder = vae.decoder + vae.state + vae.restyling.weights + vae.restyling.state
    encoder = vae.encoder if job.prefix_frames else 0
    history = int(job.schedule.lanes * job.storage.history_bytes(work.history_chunks) * head_share(job))
    in_flight = int(work.held_runs * settings.geometry.layers * layer_kv_bytes(job))
    tables = settings.family.cost.table_bytes(job.chunks, job.prompt_rows) + lasting_buffer_bytes(job, work, history)
    step, decoding = max(step_bytes(job, work), vae.restyling.scratch), vae.scratch
    frames = 2 * settings.num_frames * settings.height * settings.width * 3 * job.keeps_frames
    text_on_gpu = model.text_encoder.get("device", "cpu") != "cpu"
    keeps_text = job.steerable or TEXT_ON_CARD in job.fitted or bool(model.text_encoder.get("keep_loaded"))
    text_on_cpu = (0 if text.stays_mapped else text.weights) + (text.kept if keeps_text else 0)
    gpu_text, host_text = (text.weights, 0) if text_on_gpu else (0, text_on_cpu)

    def peak(encoding: int, weights: int, later: int) -> int:
        """The text encoder runs first. Unless it is kept, it is freed before the DiT loads."""
        return max(encoding + weights * job.denoiser_loaded, encoding * keeps_text + weights + later)

    # The decoder stays from the first finished chunk on. A chunk is decoded beside the K/V, or beside a step too.
    working_set = step + decoding if job.overlaps_decoding else max(step, decoding)
    sampling = decoder + in_flight + tables + working_set
    if job.on_gpu:
        streamed = sum(dit.layers) if settings.offload else 0
        fetched = LAYERS_ON_GPU * max(dit.layers) if settings.offload else 0
        parked = history if job.storage.offloads else 0
        read = int(job.schedule.lanes * job.storage.bytes_read(work.history_chunks) * head_share(job))
        fetched_kv = read if job.storage.offloads else 0
        history_here = history - parked + LAYERS_ON_GPU * fetched_kv // settings.geometry.layers
        history_here += job.storage.offloads * job.storage.note_bytes(work.history_chunks)
        moved, runtime = streamed + fetched_kv, RUNTIME_BYTES if job.shares_memory else CUDA_RUNTIME_BYTES
        gpu = peak(gpu_text, dit.total - streamed, fetched + history_here + sampling)
        held, working = streamed + fetched, PINNED * parked + encoder + frames
        if job.shares_memory:
            held, working = held + dit.total - streamed, working + gpu - (dit.total - streamed)
    else:
        gpu, moved, runtime = 0, 0, RUNTIME_BYTES
        held, working = dit.total, encoder + history + sampling + frames
    host = job.ranks * runtime + peak(host_text, job.ranks * held, job.ranks * working)
    weights = dit.total, text.weights, decoder + encoder
    return Memory(*weights, history, in_flight, tables + step, decoding, moved, gpu, host)


def unpageable(job: Job, memory: Memory) -> int:
    """Return the host memory of a run on the CPU, less the mapped weights that the system can drop and read again."""
    encoding = RUNTIME_BYTES + (0 if used_text_encoder(job).stays_mapped else memory.text_encoder)
    return max(encoding, memory.host - job.ranks * mapped_dit_bytes(job.settings) * (memory.host > encoding))
