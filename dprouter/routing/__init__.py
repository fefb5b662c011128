"""Who gets a request, and when. No I/O here: the clock is an argument."""
