# The code that was saved here is left out.
