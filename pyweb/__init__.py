"""Language models on WebGPU, natively and in a browser tab."""
