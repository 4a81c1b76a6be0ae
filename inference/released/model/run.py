from inference.core.run import Cache, Caption, Denoiser, Heads, Positions, Route, Run
