"""`farm keeper`: the work that needs no GPU. Any number may run at once."""
