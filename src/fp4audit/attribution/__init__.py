"""A run folder or a trace in, an audit out."""
