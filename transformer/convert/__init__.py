"""Other libraries' formats: Hugging Face folders and PyTorch modules."""
