_target_: inference.engine.loading.torch_denoiser
