"""Causal language models of Hugging Face Transformers, as members and as students.

Shapes use B for the sequences of a batch, T for their padded length, n for the scored tokens, and K for the vocabulary.
"""
