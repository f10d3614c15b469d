"""Shot lists: many requests in one file, rendered into one folder."""
