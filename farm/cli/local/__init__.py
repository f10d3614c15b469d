"""`farm up`: a whole farm on one machine, on real PostgreSQL, Valkey and Garage."""
