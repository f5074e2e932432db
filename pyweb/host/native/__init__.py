"""The host on a desktop or server: wgpu-py, files on disk, and the `tokenizers` library."""
