"""What we read and write: tokenizers, checkpoints, run folders, Hugging Face models, PyTorch encoders."""
