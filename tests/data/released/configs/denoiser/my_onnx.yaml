_target_: inference.export.runtime.onnx_denoiser
path: null # the folder that `magiflow export` wrote
providers: [CPUExecutionProvider]
