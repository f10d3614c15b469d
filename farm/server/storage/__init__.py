"""The bucket, and the database's record of what the farm put there."""
