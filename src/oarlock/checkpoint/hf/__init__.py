"""Hugging Face's safetensors folders."""
