from inference.attention.dense import auto_attention, sdpa_attention
from inference.core.run import KV, Attention
