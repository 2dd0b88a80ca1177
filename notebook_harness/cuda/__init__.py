"""One `.cu` file, two devices: a GPU through PyCUDA, and the CPU through the PTX emulator."""
