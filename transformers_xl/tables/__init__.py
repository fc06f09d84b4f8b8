"""The one reader and writer of users' tables. It knows no task."""
