"""Tokenizers, and the files of tokens that they write."""
