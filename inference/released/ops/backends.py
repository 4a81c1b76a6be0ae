from inference.attention.backends import Auto as auto
from inference.attention.backends import sdpa
