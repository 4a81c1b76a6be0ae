from inference.attention.backends import auto, sdpa
