"""Clouds as chunks of records in metres, and the classes that their codes stand for."""
