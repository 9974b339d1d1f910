"""From labelled files to a trained model."""
