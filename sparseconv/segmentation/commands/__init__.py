"""What each subcommand of `sparseconv` does and prints."""
