from inference.engine.loading import torch_denoiser
