"""Reports as one HTML file each, with no scripts and nothing to fetch."""
