"""Faster training steps: a compiled loss, and a step that is replayed as a CUDA graph."""
