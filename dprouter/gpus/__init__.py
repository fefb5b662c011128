"""What GPUs the machine has, and which replica gets which."""
