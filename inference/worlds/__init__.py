"""The worlds that the built-in models were trained on, with their checkers and memory tests."""
