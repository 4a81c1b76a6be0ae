# How unquantised weights are calibrated. A quantised checkpoint needs none of it.
prompts: null # a file or a list; null for the built-in ones; [] for the null caption, which needs no text encoder
size: null # the side of the calibration clips; null for the model's trained_size, or else 256
steps: 8
