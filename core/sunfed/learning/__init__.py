"""All torch code. Only workers and the emulator's in-process trainer import it."""
