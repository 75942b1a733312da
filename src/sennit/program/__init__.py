"""What passes between a model, the engine and a back end: programs and steps, as plain data."""
