_target_: inference.loading.torch_denoiser
