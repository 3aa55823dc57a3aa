"""Hugging Face folders: one engine, and one table per family."""
