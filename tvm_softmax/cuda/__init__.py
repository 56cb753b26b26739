"""The toolkit, the GPU and the emulator: compiles and runs any CUDA source."""
