"""A user's own ggml build: its devices and products, reached through the runner."""
