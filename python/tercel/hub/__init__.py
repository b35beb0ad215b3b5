"""A model's files: finding them on disk or on the Hugging Face Hub, and reading them."""
