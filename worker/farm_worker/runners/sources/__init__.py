"""Where a model's files come from: the Hub, a folder or an upload."""
