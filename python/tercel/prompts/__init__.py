"""From text and conversations to the token ids that a model reads."""
