"""Running a model over clouds, and writing its labels."""
