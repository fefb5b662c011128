"""A replica's life: its engine profile, process, state machine and health."""
