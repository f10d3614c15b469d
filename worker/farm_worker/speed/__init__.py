"""What makes `lossless` and `fast` quicker than the stock model. None of it acts on an `exact` job."""
