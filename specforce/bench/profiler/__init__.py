"""Where the time of one chunk goes, kernel by kernel: measured, or estimated from a dry run."""
