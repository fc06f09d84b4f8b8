"""The files that we write: saving them safely, a run's record, and the list of a model's files."""
