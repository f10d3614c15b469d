"""What makes `lossless` and `fast` quicker than the stock model, and the recipe that says which of it a job gets."""
