"""What a run did: the typed model and its file."""
