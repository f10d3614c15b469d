"""What loads a model and renders a window of it."""
