"""What a job does on its own thread in the engine: it has the runner render each of its windows."""
