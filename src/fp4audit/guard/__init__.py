"""Keeps a job's changes to files from lasting, below Python.

A seccomp filter hands the job's file calls to a supervisor. That never changes a file which the job
did not make: it gives the job a view in which the change has happened. What the job does make goes
into a journal, and is removed afterwards. Only the standard library is used, to start quickly.
"""
