"""Which operators of a model may run in 16 bits, for Relax and Relay alike."""
