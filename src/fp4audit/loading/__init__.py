"""From the paths that a user gives to the audit of one job, and from a run to a file to share."""
