"""Labelling lidar surveys: the work behind the `sparseconv` command. Not a public interface."""
