"""What the bytes mean: block types, layouts, the manifest and the errors. Nothing here does I/O."""
