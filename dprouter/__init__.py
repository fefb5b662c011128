"""One pinned inference engine per GPU, behind one OpenAI-compatible endpoint."""
