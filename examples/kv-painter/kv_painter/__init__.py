"""A toy in the shape of Bagel: a language model reads the prompt, and a flow model attends to its key-value cache."""
