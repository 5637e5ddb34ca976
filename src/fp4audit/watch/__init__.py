"""`fp4audit watch`: judges the looks that the probe takes, and keeps a campaign's verdict."""
