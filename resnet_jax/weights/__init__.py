"""Trained weights outside a run: safetensors files, and models on the Hugging Face hub."""
